//! What the chart renders and what it rejects. These tests need helm and no cluster.

mod harness;

use std::collections::{BTreeMap, BTreeSet};

use chrono::TimeDelta;
use clap::{CommandFactory, Parser};
use gracedelete::{
    cli::flags::{Cli, Command},
    config::duration,
    model::{pod::Pod, snapshot::NamespaceSnapshot},
};
use harness::{
    api::{items, text},
    chart::{CHART, CLUSTER, containers, environment, find, parse, render, render_for, render_text},
};
use serde_json::{Value, json};

/// The controller has every variable that the webhook has.
fn variables(objects: &[Value]) -> BTreeMap<String, String> {
    environment(&containers(objects)[1], "pod").into_iter().collect()
}

fn template(objects: &[Value]) -> &Value {
    &find(objects, "Deployment", "gracedelete")["spec"]["template"]
}

fn kinds(objects: &[Value]) -> BTreeSet<&str> {
    objects.iter().map(|object| text(&object["kind"])).collect()
}

fn controller(flags: &[String]) -> Option<gracedelete::cli::flags::Controller> {
    let words = ["gracedelete", "controller"].into_iter().chain(flags.iter().map(String::as_str));
    match Cli::try_parse_from(words).ok()?.command {
        Command::Controller(flags) => Some(flags),
        _ => None,
    }
}

#[track_caller]
fn assert_rejected(values: &str, words: &[&str]) {
    let Err(message) = render_text(values) else { panic!("accepted: {values}") };
    assert!(words.iter().all(|word| message.contains(word)), "{values}: {message}");
}

fn everything() -> Value {
    let on = json!({"enabled": true});
    json!({
        "certificates": {"certManager": on},
        "networkPolicy": on, "serviceMonitor": on, "prometheusRule": on, "grafanaDashboard": on,
    })
}

#[test]
fn an_unknown_key_is_rejected_and_named() {
    assert_rejected("intervall: 10s", &["intervall"]);
    assert_rejected("certificates: {certManager: {enable: true}}", &["certManager", "enable"]);
}

#[test]
fn a_bad_value_is_rejected_and_named() {
    assert_rejected("drainDelay: soon", &["drainDelay"]);
    assert_rejected("certificates: {lifetime: 30d}", &["lifetime"]);
    assert_rejected("deadline: 721h", &["deadline", "720h"]);
    assert_rejected("drainBy: gates", &["drainBy"]);
    assert_rejected("replicaCount: '010'", &["replicaCount"]);
    assert_rejected("ports: {webhook: '65536'}", &["webhook"]);
    assert_rejected("sidecar: {resources: {limits: {memory: 32MB}}}", &["sidecar", "memory"]);
    assert_rejected("sidecar: {resources: {requests: {cpus: 1}}}", &["cpus"]);
}

#[test]
fn drain_by_gate_is_rejected_with_its_replacement() {
    for spelling in ["gate", " Gate "] {
        assert_rejected(&json!({"drainBy": spelling}).to_string(), &["drainBy", "replace gate with sleep"]);
        let error = Cli::try_parse_from(["gracedelete", "controller", "--drain-by", spelling]).unwrap_err();
        assert!(error.to_string().contains("replace gate with sleep"), "{error}");
    }
}

#[test]
fn shell_images_can_be_replaced_emptied_or_left_to_the_binary() {
    for (values, expected) in [
        ("shellImages: [redis, 'example.com/*:$(TAG)']", Some("redis,example.com/*:$(TAG)")),
        ("shellImages: []", Some("")),
        ("shellImages: null", None),
    ] {
        let variables = variables(&parse(&render_text(values).unwrap()));
        assert_eq!(variables.get("GRACEDELETE_SHELL_IMAGES").map(String::as_str), expected, "{values}");
    }
}

#[test]
fn add_startup_probe_accepts_every_spelling_of_a_boolean() {
    for (value, expected) in [("true", "true"), ("'Yes'", "true"), ("'false'", "false"), ("null", "false")] {
        let objects = parse(&render_text(&format!("addStartupProbe: {value}")).unwrap());
        assert_eq!(variables(&objects)["GRACEDELETE_ADD_STARTUP_PROBE"], expected, "{value}");
    }
    assert_rejected("addStartupProbe: sometimes", &["addStartupProbe"]);
}

#[test]
fn a_key_left_empty_is_named_and_not_read_as_false_or_zero() {
    for key in ["replaceFirst", "replicaCount", "logLevel", "flowSchema", "podLabels"] {
        assert_rejected(&format!("{key}:"), &[key, "schema"]);
    }
    assert_rejected("image: {tag: }", &["tag"]);
    assert_rejected("ports: {service: }", &["service"]);
}

#[test]
fn an_interval_works_quoted_or_not_and_a_bare_number_asks_for_a_unit() {
    for quote in ["", "\"", "'"] {
        for interval in ["10s", "1m30s", "500ms"] {
            let objects = parse(&render_text(&format!("interval: {quote}{interval}{quote}")).unwrap());
            assert_eq!(variables(&objects)["GRACEDELETE_INTERVAL"], interval);
        }
        assert_rejected(&format!("interval: {quote}10{quote}"), &["interval", "needs a unit", "10s"]);
    }
}

#[test]
fn chart_flag_and_annotation_read_a_duration_alike() {
    let (longest, too_long) = ("1s".repeat(32), "1s".repeat(33));
    let good = [
        "0", "0s", "90s", "1m30s", "1.5m", ".5s", "1.s", "30s1m", "500ms", "7us", "7µs", "7μs", "9ns", "720h", "1M30S",
        "1m 30s", "90 s", " 90s\r\n", "'90s'", "\"90s\"", &longest,
    ];
    let bad = [
        "",
        "10",
        "00",
        "0.0",
        "s",
        ".s",
        "-5s",
        "+5s",
        "1 0s",
        "1m s",
        "1m30",
        "1d",
        "1e3s",
        "1,5s",
        "1..5s",
        "１０s",
        "720h1ns",
        "9999999999h",
        &too_long,
    ];
    let mut policy = controller(&[]).unwrap().service.policy();
    policy.max_deadline = duration::LONGEST;
    for spelling in good.into_iter().chain(bad) {
        let meaning = duration::parse(spelling).ok();
        assert_eq!(meaning.is_some(), good.contains(&spelling), "{spelling:?}");

        let flag = |value: &str| controller(&[format!("--deadline={value}")]).map(|flags| flags.service.deadline);
        assert_eq!(flag(spelling), meaning, "flag {spelling:?}");

        let pod = json!({"metadata": {"annotations": {"gracedelete.io/deadline": spelling}}});
        let pod = serde_json::from_str::<Pod>(&pod.to_string()).unwrap();
        let pod_settings = policy.resolve_overrides(&pod, &NamespaceSnapshot::default());
        assert_eq!(
            pod_settings.warnings.is_empty().then_some(pod_settings.deadline),
            meaning,
            "annotation {spelling:?}"
        );

        let rendered = render_text(&json!({"deadline": spelling}).to_string()).ok();
        let passed_on = rendered.map(|manifests| flag(&variables(&parse(&manifests))["GRACEDELETE_DEADLINE"]));
        assert_eq!(passed_on, meaning.map(Some::<TimeDelta>), "chart {spelling:?}");
    }
}

#[test]
fn chart_and_flag_have_the_same_lower_limits() {
    for (path, flag, good, bad) in [
        ("interval: %", "interval", "100ms", "99999us"),
        ("resyncPeriod: %", "resync-period", "1s", "0"),
        ("reconcileInterval: %", "reconcile-interval", "1s", "999ms"),
        ("reconcileInterval: %", "reconcile-interval", "0", "1us"),
        ("certificates: {lifetime: %}", "certificate-lifetime", "20s", "19s"),
    ] {
        for value in [good, bad] {
            assert_eq!(render_text(&path.replace('%', value)).is_ok(), value == good, "{path} {value}");
            assert_eq!(controller(&[format!("--{flag}={value}")]).is_some(), value == good, "{flag} {value}");
        }
    }
}

#[test]
fn two_renders_are_identical() {
    for values in [json!({}), everything()] {
        assert_eq!(render_text(&values.to_string()).unwrap(), render_text(&values.to_string()).unwrap());
    }
}

#[test]
fn a_changed_setting_reaches_the_pods() {
    let before = render(&json!({}));
    let changes = json!({
        "interval": "7s", "drainDelay": "7s", "deadline": "7s", "maxDeadline": "7s", "reconcileInterval": "7s",
        "resyncPeriod": "7s", "shutdownDelay": "7s", "drainBy": "sleep", "replaceFirst": "false",
        "addStartupProbe": "true", "shellImages": "example.com/*",
        "passThroughUsers": "reaper", "mode": "kusionstack", "logLevel": "debug", "logFormat": "json",
    });
    for (key, value) in changes.as_object().unwrap() {
        let after = render(&json!({key: value}));
        assert_ne!(template(&after), template(&before), "{key}");
        let name = format!("GRACEDELETE{}", key.to_uppercase());
        let changed = variables(&after).into_iter().find(|(variable, _)| variable.replace('_', "") == name);
        assert_eq!(changed.unwrap().1, text(value), "{key}");
    }
}

#[test]
fn the_charts_defaults_are_the_flags_defaults() {
    let (objects, cli) = (render(&json!({})), Cli::command());
    for container in containers(&objects) {
        let command = cli.find_subcommand(text(&container["args"][0])).unwrap();
        for (name, value) in environment(container, "pod") {
            // These are about running in a pod, from an image.
            if !["GRACEDELETE_STANDBY", "GRACEDELETE_IDENTITY", "GRACEDELETE_SIDECAR", "GLIBC_TUNABLES"]
                .contains(&&*name)
            {
                let flag = command.get_arguments().find(|flag| flag.get_env() == Some(name.as_ref())).expect(&name);
                assert_eq!(flag.get_default_values().join(",".as_ref()), *value, "{name}");
            }
        }
    }
}

#[test]
fn the_webhook_leaves_the_kubelets_port_alone_on_the_hosts_network() {
    for (values, port, host_network) in [
        (json!({}), 10250, Value::Null),
        (json!({"hostNetwork": "false"}), 10250, Value::Null),
        (json!({"hostNetwork": true}), 10262, json!(true)),
        (json!({"hostNetwork": true, "ports": {"webhook": 9443}}), 9443, json!(true)),
    ] {
        let objects = render(&values);
        assert_eq!(template(&objects)["spec"]["hostNetwork"], host_network, "{values}");
        assert_eq!(containers(&objects)[0]["ports"][0]["containerPort"], port, "{values}");
        assert_eq!(variables(&objects)["GRACEDELETE_PORT"], port.to_string(), "{values}");
    }
}

#[test]
fn the_webhook_leaves_the_kubelets_port_alone_on_eks() {
    for (values, port) in [("{}", 9443), ("hostNetwork: true", 10262), ("ports: {webhook: 10250}", 10250)] {
        let objects = parse(&render_for(&[CLUSTER, "vpcresources.k8s.aws/v1beta1"], values).unwrap());
        assert_eq!(containers(&objects)[0]["ports"][0]["containerPort"], port, "{values}");
        assert_eq!(variables(&objects)["GRACEDELETE_PORT"], port.to_string(), "{values}");
    }
}

#[test]
fn every_pod_names_its_user_unless_openshift_assigns_one() {
    let (plain, openshift) = (&[CLUSTER][..], &[CLUSTER, "security.openshift.io/v1"][..]);
    for (apis, values, ids) in [
        (plain, "{}", json!([65532, 65532])),
        (plain, "podSecurityContext: {runAsUser: null}", json!([null, 65532])),
        (plain, "podSecurityContext: null", json!([null, null])),
        (openshift, "{}", json!([null, null])),
        (openshift, "podSecurityContext: {runAsUser: 1000680000}", json!([1000680000, null])),
    ] {
        let objects = parse(&render_for(apis, values).unwrap());
        let job = |name| &find(&objects, "Job", name)["spec"]["template"];
        let test = find(&objects, "Pod", "gracedelete-test");
        for pod in [template(&objects), job("gracedelete-doctor"), job("gracedelete-release-all"), test] {
            let context = &pod["spec"]["securityContext"];
            assert_eq!(json!([context["runAsUser"], context["runAsGroup"]]), ids, "{apis:?} {values}");
        }
    }
}

#[test]
fn only_manifests_for_an_unknown_cluster_ask_openshift_for_a_fixed_user() {
    for (apis, asks) in [(&[][..], true), (&[CLUSTER], false), (&["security.openshift.io/v1"], false)] {
        assert_eq!(render_for(apis, "{}").unwrap().contains("nonroot-v2"), asks, "{apis:?}");
    }
}

#[test]
fn a_plain_render_lacks_the_hooks_and_their_rights_and_nothing_else() {
    let names = |apis| -> BTreeSet<_> {
        let objects = parse(&render_for(apis, &everything().to_string()).unwrap());
        objects.iter().map(|object| [&object["metadata"]["name"], &object["kind"]].map(Value::to_string)).collect()
    };
    let (plain, mut installed) = (names(&[]), names(&[CLUSTER]));
    let of_hooks = ["hooks", "doctor", "release-all", "test"].map(|name| format!("\"gracedelete-{name}\""));
    installed.retain(|[name, _]| !of_hooks.contains(name));
    assert_eq!(plain, installed);
}

#[test]
fn a_digest_replaces_the_tag_in_every_container() {
    let digest = format!("sha256:{}", "a".repeat(64));
    let images = |image: Value| -> BTreeSet<String> {
        let manifests = render_text(&json!({"image": image}).to_string()).unwrap();
        manifests.lines().filter_map(|line| serde_json::from_str(line.trim().strip_prefix("image: ")?).ok()).collect()
    };
    assert_eq!(images(json!({})), [format!("gracedelete:{}", env!("CARGO_PKG_VERSION"))].into());
    assert_eq!(images(json!({"tag": "1.10"})), ["gracedelete:1.10".into()].into());
    assert_eq!(images(json!({"tag": "1.10", "digest": digest})), [format!("gracedelete@{digest}")].into());
}

#[test]
fn a_tag_that_yaml_reads_as_a_number_asks_for_quotes() {
    for tag in ["1.0", "1.10", "0123456"] {
        assert_rejected(&format!("image: {{tag: {tag}}}"), &["image.tag", "quotes"]);
    }
}

#[test]
fn certificates_come_from_one_of_three_sources() {
    let issuer = json!({"name": "corporate", "kind": "ClusterIssuer"});
    for (certificates, source, added) in [
        (json!({}), None, &[][..]),
        (json!({"existingSecret": "mine"}), Some("mine"), &[]),
        (json!({"certManager": {"enabled": true}}), Some("gracedelete-cert-manager"), &["Certificate", "Issuer"]),
        (
            json!({"certManager": {"enabled": true, "issuerRef": issuer}}),
            Some("gracedelete-cert-manager"),
            &["Certificate"],
        ),
    ] {
        let objects = render(&json!({"certificates": certificates}));
        assert_eq!(variables(&objects).get("GRACEDELETE_CERTIFICATE_SOURCE").map(String::as_str), source);
        let rules = items(&find(&objects, "Role", "gracedelete")["rules"]).iter();
        let secrets =
            rules.filter(|rule| rule["resources"][0] == "secrets").map(|rule| text(&rule["resourceNames"][0]));
        assert!(secrets.eq(["gracedelete"].into_iter().chain(source)), "{certificates}");
        assert_eq!(kinds(&objects).intersection(&["Certificate", "Issuer"].into()).copied().collect::<Vec<_>>(), added);
        if !added.is_empty() {
            let spec = &find(&objects, "Certificate", "gracedelete")["spec"];
            assert_eq!(spec["secretName"].as_str(), source);
            assert_eq!(spec["dnsNames"], json!(["gracedelete.gracedelete.svc"]));
            assert_eq!(spec["issuerRef"] == issuer, !added.contains(&"Issuer"));
        }
    }
    assert_rejected("certificates: {existingSecret: mine, certManager: {enabled: true}}", &["not both"]);
    assert_rejected("certificates: {existingSecret: gracedelete}", &["existingSecret", "taken"]);
}

#[test]
fn optional_objects_come_and_go_with_their_values() {
    let plain = render(&json!({}));
    for (values, differing) in [
        ("networkPolicy: {enabled: true}", &["NetworkPolicy"][..]),
        ("serviceMonitor: {enabled: true}", &["ServiceMonitor"]),
        ("prometheusRule: {enabled: true}", &["PrometheusRule"]),
        ("flowSchema: false", &["FlowSchema", "PriorityLevelConfiguration"]),
        ("mode: kusionstack", &["ConfigMap", "MutatingWebhookConfiguration"]),
    ] {
        let objects = parse(&render_text(values).unwrap());
        assert_eq!(Vec::from_iter(&kinds(&objects) ^ &kinds(&plain)), differing, "{values}");
    }
    // The history is a ConfigMap too.
    for (values, expected_count) in
        [("grafanaDashboard: {enabled: true}", 2), ("grafanaDashboard: {enabled: 'false'}", 1)]
    {
        let objects = parse(&render_text(values).unwrap());
        assert_eq!(objects.iter().filter(|object| object["kind"] == "ConfigMap").count(), expected_count, "{values}");
    }
    let checks = |objects: &[Value]| objects.iter().any(|object| object["metadata"]["name"] == "gracedelete-doctor");
    assert!(checks(&plain) && !checks(&render(&json!({"startupCheck": false}))));
}

#[test]
fn a_users_text_stays_text() {
    let odd = "a: \"b\" 'c' #d {{ .e }} $(HOME) \\ }]\n---\nkind: Secret";
    let map = json!({"note": odd, "on": "true", "number": "010"});
    let objects = render(&json!({
        "passThroughUsers": [odd], "podAnnotations": map, "podLabels": map, "commonLabels": map, "nodeSelector": map,
        "priorityClassName": odd, "image": {"repository": odd, "tag": "t"}, "certificates": {"existingSecret": odd},
    }));
    assert_eq!(objects.len(), render(&json!({})).len());
    let (pod, service) = (template(&objects), find(&objects, "Service", "gracedelete"));
    let (metadata, spec) = (&pod["metadata"], &pod["spec"]);
    for rendered in
        [&metadata["annotations"], &metadata["labels"], &spec["nodeSelector"], &service["metadata"]["labels"]]
    {
        assert!(map.as_object().unwrap().iter().all(|(key, value)| rendered[key] == *value), "{rendered}");
    }
    assert_eq!(spec["priorityClassName"], odd);
    assert_eq!(containers(&objects)[0]["image"], format!("{odd}:t"));
    assert_eq!(variables(&objects)["GRACEDELETE_PASS_THROUGH_USERS"], odd);
    // The kubelet would expand $(HOME).
    assert!(containers(&objects)[0]["env"].to_string().contains("$$(HOME)"));
}

#[test]
fn our_own_budget_lets_a_lone_or_broken_replica_go() {
    let objects = render(&json!({"replicaCount": 1}));
    let selector = &find(&objects, "Deployment", "gracedelete")["spec"]["selector"];
    assert_eq!(
        find(&objects, "PodDisruptionBudget", "gracedelete")["spec"],
        json!({"maxUnavailable": 1, "unhealthyPodEvictionPolicy": "AlwaysAllow", "selector": selector})
    );
}

#[test]
fn every_alert_has_a_rule_test_that_fires_and_one_that_does_not() {
    let read = |path: String| serde_saphyr::from_str::<Value>(&std::fs::read_to_string(path).unwrap()).unwrap();
    let (rules, tests) =
        (read(format!("{CHART}/files/alerts.yaml")), read(format!("{}/tests/alerts.yaml", env!("CARGO_MANIFEST_DIR"))));
    let alerts = items(&rules["groups"]).iter().flat_map(|group| items(&group["rules"]));
    let wanted: BTreeSet<_> =
        alerts.flat_map(|rule| [true, false].map(|quiet| (text(&rule["alert"]), quiet))).collect();
    let checks = items(&tests["tests"]).iter().flat_map(|test| items(&test["alert_rule_test"]));
    let tested = checks.map(|check| (text(&check["alertname"]), items(&check["exp_alerts"]).is_empty()));
    assert_eq!(wanted, tested.collect());
}

#[test]
fn the_dashboard_and_the_alerts_name_only_metrics_that_exist() {
    let served = harness::metrics::all_served();
    let series: BTreeSet<_> = served.lines().filter_map(|line| line.split(['{', ' ']).next()).collect();
    for file in ["dashboard.json", "alerts.yaml"] {
        let source = std::fs::read_to_string(format!("{CHART}/files/{file}")).unwrap();
        let words = source.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
        let named: BTreeSet<_> = words.filter(|word| word.starts_with("gracedelete_")).collect();
        assert!(!named.is_empty() && named.is_subset(&series), "{file}: {:?}", &named - &series);
    }
}
