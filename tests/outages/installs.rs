//! Installs with the real helm and kubectl, and with stand-ins for what some platforms do to one.

use std::process::{Command, Output};

use serde_json::{Value, json};

use crate::{
    harness::{
        RUNTIME,
        api::{JSON, items, text},
        chart::{CHART, NAMESPACE, find},
        kubelet::pod_path,
        tools, wait_until,
        world::{MUTATING, Setup, VALIDATING, World},
    },
    lets_no_delete_through, with_plane,
};

const PODS: &str = "/api/v1/namespaces/gracedelete/pods";
const JOBS: &str = "/apis/batch/v1/namespaces/gracedelete/jobs";
const DEPLOYMENT: &str = "/apis/apps/v1/namespaces/gracedelete/deployments/gracedelete";

/// The Service is there first, as a name for loopback. Helm adopts it, and no apply changes its type.
fn with_empty_cluster(test: impl FnOnce(&World)) {
    with_plane(
        || World::without_chart(Setup::default()),
        |world| {
            let metadata = json!({
                "name": "gracedelete", "labels": {"app.kubernetes.io/managed-by": "Helm"},
                "annotations": {"meta.helm.sh/release-name": "gracedelete", "meta.helm.sh/release-namespace": NAMESPACE},
            });
            let service = json!({"metadata": metadata, "spec": {"type": "ExternalName", "externalName": "localhost"}});
            world.api.post("/api/v1/namespaces/gracedelete/services", service).ok();
            test(world);
        },
    );
}

fn run(world: &World, program: &str, args: &[&str]) -> Output {
    let mut command = Command::new(tools::path(program));
    command.env_clear().env("HOME", &world.plane.scratch.path).env("KUBECONFIG", &world.plane.kubeconfig);
    command.current_dir(&world.plane.scratch.path).args(args).args(["--namespace", NAMESPACE]).output().unwrap()
}

#[track_caller]
fn succeeded(output: Output) -> String {
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// Runs `helm install`, `upgrade` or `template`.
fn helm(world: &World, verb: &str, changes: Value) -> Output {
    let values = world.plane.scratch.write("values.json", world.values(changes).to_string());
    run(world, "helm", &[verb, "gracedelete", CHART, "--values", &values, "--timeout=90s"])
}

/// Renders into `rendered.yaml`, which is also all of a kustomization, and applies it.
#[track_caller]
fn apply_rendered(world: &World, changes: Value, flags: &[&str]) {
    world.plane.scratch.write("rendered.yaml", succeeded(helm(world, "template", changes)));
    world.plane.scratch.write("kustomization.yaml", "resources: [rendered.yaml]");
    succeeded(run(world, "kubectl", &[&["apply"], flags].concat()));
}

/// Plays the kubelet of the hook that `command` waits for. `work` says whether the hook succeeds.
fn with_hook(
    world: &World,
    args: &str,
    work: impl FnOnce() -> bool,
    command: impl FnOnce() -> Output + Send,
) -> Output {
    std::thread::scope(|scope| {
        let command = scope.spawn(command);
        let is_it =
            |pod: &&Value| pod["spec"]["containers"][0]["args"][0] == args && pod["status"]["phase"] == "Running";
        let running = || items(&world.api.get(PODS).body["items"]).iter().find(is_it).map(pod_path);
        wait_until("the hook runs", || command.is_finished() || running().is_some());
        let Some(pod) = running() else { panic!("{args} did not run: {:?}", command.join()) };
        let phase = if work() { "Succeeded" } else { "Failed" };
        world.api.patch(&format!("{pod}/status"), json!({"status": {"phase": phase}}));
        command.join().unwrap()
    })
}

fn configurations(world: &World) -> [u16; 2] {
    [VALIDATING, MUTATING].map(|path| world.api.get(path).code)
}

#[track_caller]
fn await_rollout(world: &World) {
    wait_until("the chart's own pods run", || world.api.get(DEPLOYMENT).body["status"]["readyReplicas"] == 2);
}

fn rendered_install_protects_pods_and_can_be_upgraded(flags: &[&str]) {
    with_empty_cluster(|world| {
        apply_rendered(world, json!({}), flags);
        await_rollout(world);
        world.add_replica();
        let (code, report) = world.cli(&["doctor", "--wait=90s"]);
        assert_eq!(code, 0, "{report}");
        wait_until("the replica sees the leader", || world.metric(&["lease_live"]) >= 1.0);

        let app = world.opted_in();
        lets_no_delete_through(&app, || apply_rendered(world, json!({"image": {"tag": "next"}}), flags));
        let image = &world.api.get(DEPLOYMENT).body["spec"]["template"]["spec"]["containers"][0]["image"];
        assert_eq!(image, "gracedelete:next");
        assert_eq!(world.api.get(JOBS).body["items"], json!([]));
        assert_eq!(world.api.get(&format!("{PODS}/gracedelete-test")).code, 404);
    });
}

#[test]
fn rendered_manifests_protect_pods_through_a_change_of_version() {
    rendered_install_protects_pods_and_can_be_upgraded(&["--filename=rendered.yaml"]);
}

#[test]
fn a_kustomization_applied_on_the_servers_side_does_the_same() {
    rendered_install_protects_pods_and_can_be_upgraded(&["--kustomize=.", "--server-side"]);
}

#[test]
fn helm_runs_every_hook_and_removes_nothing_until_release_all_has_succeeded() {
    with_empty_cluster(|world| {
        let start = || {
            world.start_replicas();
            true
        };
        succeeded(with_hook(world, "doctor", start, || helm(world, "install", json!({}))));
        let test = || run(world, "helm", &["test", "gracedelete", "--timeout=90s"]);
        succeeded(with_hook(world, "doctor", || world.hook("test").status.success(), test));

        let app = world.stateful_set(1);
        let pod = app.first();
        pod.hold_and_evict();
        let uninstall = || run(world, "helm", &["uninstall", "gracedelete", "--timeout=90s"]);
        assert!(!with_hook(world, "release-all", || false, uninstall).status.success());
        let job = world.api.get(&format!("{JOBS}/gracedelete-release-all")).ok();
        let failure = items(&job["status"]["conditions"]).iter().find(|condition| condition["type"] == "Failed");
        assert!(failure.is_some() && job["status"]["failed"] == 1, "it was tried again: {job}");
        assert_eq!(configurations(world), [200, 200]);
        assert_eq!(pod.delete_as_controller().code, 403);

        // The way back from an uninstall that failed.
        assert!(!helm(world, "upgrade", json!({})).status.success());
        let rollback = || run(world, "helm", &["rollback", "gracedelete", "1", "--timeout=90s"]);
        succeeded(with_hook(world, "doctor", || world.hook("doctor").status.success(), rollback));
        succeeded(with_hook(world, "doctor", || true, || helm(world, "upgrade", json!({}))));

        pod.hold(false);
        succeeded(with_hook(world, "release-all", || world.hook("release-all").status.success(), uninstall));
        world.kill_replicas();
        assert_eq!(configurations(world), [404, 404]);
        assert_eq!(world.api.get(DEPLOYMENT).code, 404);
        app.settle(1);
    });
}

/// Serves a platform's API group, and refuses any pod that breaks `rule`, as `refused` does.
fn imitate(world: &World, [group, version, kind, plural]: [&str; 4], rule: &str, refused: Value) {
    let schema = json!({"openAPIV3Schema": {"type": "object"}});
    world.api.apply(&json!({
        "apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition",
        "metadata": {"name": format!("{plural}.{group}")},
        "spec": {
            "group": group, "scope": "Cluster", "names": {"kind": kind, "plural": plural},
            "versions": [{"name": version, "served": true, "storage": true, "schema": schema}],
        },
    }));
    let pods = json!({"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["pods"]});
    let validations = json!([{"expression": rule, "message": "the platform refuses"}]);
    for (kind, spec) in [
        (
            "ValidatingAdmissionPolicy",
            json!({"matchConstraints": {"resourceRules": [pods]}, "validations": validations}),
        ),
        ("ValidatingAdmissionPolicyBinding", json!({"policyName": "platform", "validationActions": ["Deny"]})),
    ] {
        let version = "admissionregistration.k8s.io/v1";
        world.api.apply(&json!({"apiVersion": version, "kind": kind, "metadata": {"name": "platform"}, "spec": spec}));
    }
    let pod = json!({"metadata": {"name": "refused"}, "spec": refused});
    wait_until("the platform's rule is in force", || {
        let reply = world.api.post("/api/v1/namespaces/default/pods?dryRun=All", pod.clone());
        reply.message().contains("the platform refuses") && world.api.get(&format!("/apis/{group}/{version}")).is_ok()
    });
}

/// A pod may choose its user only if its service account may use `nonroot-v2`.
fn imitate_openshift(world: &World) {
    let rule = "!has(object.spec.securityContext.runAsUser)
        || authorizer.serviceAccount(request.namespace, object.spec.serviceAccountName)
            .group('security.openshift.io').resource('securitycontextconstraints')
            .namespace(request.namespace).name('nonroot-v2').check('use').allowed()";
    let refused = json!({"securityContext": {"runAsUser": 65532}, "containers": [{"name": "a", "image": "a"}]});
    let api = ["security.openshift.io", "v1", "SecurityContextConstraints", "securitycontextconstraints"];
    imitate(world, api, rule, refused);
}

#[test]
fn helm_installs_where_openshift_assigns_the_user() {
    with_empty_cluster(|world| {
        imitate_openshift(world);
        succeeded(with_hook(world, "doctor", || true, || helm(world, "install", json!({}))));
        await_rollout(world);
    });
}

#[test]
fn rendered_manifests_start_on_openshift_too() {
    with_empty_cluster(|world| {
        imitate_openshift(world);
        apply_rendered(world, json!({}), &["--filename=rendered.yaml"]);
        await_rollout(world);
    });
}

#[test]
fn helm_installs_where_fargates_kubelet_shares_the_pods_address() {
    with_empty_cluster(|world| {
        let rule = "object.spec.containers.all(c, !has(c.ports) || c.ports.all(port, port.containerPort != 10250))";
        let refused = json!({"containers": [{"name": "a", "image": "a", "ports": [{"containerPort": 10250}]}]});
        let api = ["vpcresources.k8s.aws", "v1beta1", "SecurityGroupPolicy", "securitygrouppolicies"];
        imitate(world, api, rule, refused);
        succeeded(helm(world, "install", json!({"startupCheck": false})));
        await_rollout(world);
    });
}

/// One round of AKS's admissions enforcer, which narrows every configuration that has not opted out.
fn enforce(world: &World) {
    for path in [VALIDATING, MUTATING] {
        let mut configuration = world.api.get(path).ok();
        if text(&configuration["metadata"]["annotations"]["admissions.enforcer/disabled"]) == "true" {
            continue;
        }
        for webhook in configuration["webhooks"].as_array_mut().unwrap() {
            let expressions = &mut webhook["namespaceSelector"]["matchExpressions"];
            let theirs = json!({"key": "kubernetes.azure.com/managedby", "operator": "NotIn", "values": ["aks"]});
            *expressions = items(expressions).iter().cloned().chain([theirs]).collect();
        }
        let path = format!("{path}?fieldManager=admissionsenforcer");
        RUNTIME.block_on(world.api.send("PUT", &path, JSON, &configuration)).ok();
    }
}

#[test]
fn an_upgrade_does_not_conflict_with_the_admissions_enforcer_of_aks() {
    with_empty_cluster(|world| {
        succeeded(helm(world, "install", json!({"startupCheck": false})));
        enforce(world);
        succeeded(helm(world, "upgrade", json!({"startupCheck": false, "drainDelay": "7s"})));

        // Without the annotation, the same round makes a server-side apply conflict.
        let manifests = world.render(json!({}));
        let wanted = find(&manifests, "ValidatingWebhookConfiguration", "gracedelete");
        world.api.apply(wanted);
        world.api.patch(VALIDATING, json!({"metadata": {"annotations": {"admissions.enforcer/disabled": null}}}));
        enforce(world);
        let reply = world.api.try_apply(wanted, "helm");
        assert!(reply.code == 409 && reply.message().contains("admissionsenforcer"), "{reply:?}");
    });
}
