//! The certificate Secret and the webhook configurations.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::json;

use crate::{
    harness::{
        api::text,
        wait_until,
        world::{MUTATING, SECRET, VALIDATING, World},
    },
    lets_no_delete_through, with_world,
};

/// Waits until the Secret has another certificate, and the old CA has left the bundle.
fn await_rotation(world: &World, old: &str) {
    wait_until("the rotation is over", || {
        let ca = world.api.get(SECRET).body["data"]["ca.crt"].take();
        let bundle = world.api.get(VALIDATING).body["webhooks"][0]["clientConfig"]["caBundle"].take();
        ca.is_string() && ca != BASE64_STANDARD.encode(old) && bundle == ca
    });
}

#[test]
fn certificates_renew_before_they_expire_and_no_review_fails() {
    with_world(json!({"certificates": {"lifetime": "20s"}}), |world| {
        let token = world.secret("token");
        lets_no_delete_through(&world.opted_in(), || {
            (0..3).for_each(|_| await_rotation(world, &world.secret("ca.crt")))
        });
        assert_eq!(world.secret("token"), token);
    });
}

#[test]
fn a_deleted_or_corrupt_secret_is_reissued_and_no_review_fails() {
    with_world(json!({}), |world| {
        lets_no_delete_through(&world.opted_in(), || {
            let (ca, token) = (world.secret("ca.crt"), world.secret("token"));
            world.api.delete(SECRET).ok();
            await_rotation(world, &ca);
            assert_ne!(world.secret("token"), token);

            let ca = world.secret("ca.crt");
            world.api.patch(SECRET, json!({"data": {"tls.key": BASE64_STANDARD.encode("rubbish")}}));
            await_rotation(world, &ca);
        });
    });
}

#[test]
fn a_wiped_bundle_and_path_come_back_and_a_providers_selector_survives() {
    with_world(json!({}), |world| {
        let theirs = json!({"matchLabels": {"example.com/managed": "no"}});
        for path in [VALIDATING, MUTATING] {
            let hook = world.api.get(path).ok()["webhooks"][0].take();
            let wiped = json!({"caBundle": null, "service": {"path": null}});
            let patch = json!({"name": hook["name"], "clientConfig": wiped, "namespaceSelector": theirs});
            world.api.patch(path, json!({"webhooks": [patch]}));
            wait_until("both are back", || {
                world.api.get(path).body["webhooks"][0]["clientConfig"] == hook["clientConfig"]
            });
            assert_eq!(
                world.api.get(path).body["webhooks"][0]["namespaceSelector"]["matchLabels"],
                theirs["matchLabels"]
            );
        }
    });
}

#[test]
fn a_certificate_from_an_existing_secret_is_served_and_followed() {
    with_world(json!({"replicaCount": 1}), |world| {
        let issue = || {
            let issued = rcgen::generate_simple_self_signed(["gracedelete.gracedelete.svc".to_owned()]).unwrap();
            let data = json!({"ca.crt": issued.cert.pem(), "tls.crt": issued.cert.pem(), "tls.key": issued.signing_key.serialize_pem()});
            let metadata = json!({"name": "theirs", "namespace": "gracedelete"});
            world.api.apply(&json!({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": data}));
            wait_until("it is in use", || world.secret("tls.crt") == text(&data["tls.crt"]));
            await_rotation(world, "");
        };
        world.kill_replicas();
        world.install(json!({"certificates": {"existingSecret": "theirs"}}));
        world.add_replica();
        issue();
        world.await_protection();
        lets_no_delete_through(&world.opted_in(), issue);
    });
}
