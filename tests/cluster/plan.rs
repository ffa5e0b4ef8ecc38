//! `plan` on a cluster, and whether its forecasts come true.

use std::{collections::BTreeSet, process::Command};

use serde_json::{Value, json};

use crate::{
    WORLD,
    cli::publish_settings,
    harness::{
        api::{Api, items, text},
        app::{App, DEADLINE, ENABLED, HOLD, PROTECTED, REPLACE_FIRST, annotated, merged},
        kubelet::{Fate, add_node, is_ready},
        plane, tools, wait_until,
        world::{Setup, World},
    },
    workloads::{
        AGENT_ROLE, PATCHED_NAMES, Workload, build_all_objects, find_entry, list_cases, list_entries, list_ids,
    },
};

/// Runs `plan` as an administrator.
#[track_caller]
pub fn get_plan(app: &App, args: &[&str]) -> Value {
    let (exit_code, output) = app.world.cli(&[&["plan", "-n", &app.namespace, "-o", "json"], args].concat());
    assert_eq!(exit_code, 0, "{output}");
    serde_json::from_str(&output).unwrap()
}

pub fn apply_objects(app: &App, objects: &[Value]) {
    let is_selector = |object: &&Value| ["Service", "PodDisruptionBudget"].contains(&text(&object["kind"]));
    let apply =
        |object: &Value| app.api.apply(&merged(object.clone(), json!({"metadata": {"namespace": app.namespace}})));
    objects.iter().filter(is_selector).for_each(|object| drop(apply(object)));
    app.world.wait_for_watches();
    objects.iter().filter(|object| !is_selector(object)).for_each(|object| drop(apply(object)));
}

/// The workload's pods that are not terminating, as the API server has them now.
pub fn list_pods(app: &App, name: &str) -> Vec<Value> {
    let list = app.api.get(&app.path(&format!("pods?labelSelector=app%3D{name}"))).ok();
    items(&list["items"]).iter().filter(|pod| pod["metadata"]["deletionTimestamp"].is_null()).cloned().collect()
}

pub fn opt_in(app: &App) {
    app.set_opt_in(Some("true"));
    wait_until("every pod has the label", || app.count_pods(|pod| pod["metadata"]["labels"][PROTECTED] != "true") == 0);
    app.world.wait_for_watches();
}

/// Runs a risk's `kubectl patch` command as `plan` prints it.
#[track_caller]
pub fn run_patch_command(app: &App, risk: &Value) {
    let script = format!("kubectl() {{ command \"$0\" \"$@\"; }}; {}", text(&risk["patch"]["command"]));
    let mut shell = Command::new("sh");
    shell.args(["-c", &script]).arg(tools::path("kubectl")).env("KUBECONFIG", &app.world.plane.kubeconfig);
    let output = shell
        .env("HOME", &app.world.plane.scratch.path)
        .env_remove("HTTPS_PROXY")
        .env_remove("https_proxy")
        .output()
        .unwrap();
    assert!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
}

/// A kubeconfig with the `view` role in the app's namespace, and no other permission.
fn create_viewer(app: &App) -> String {
    // These are the rules of `view`, which no controller aggregates into that role here.
    let role =
        json!({"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": "system:aggregate-to-view"});
    let subject = json!({"kind": "ServiceAccount", "name": "default", "namespace": app.namespace});
    let binding = json!({"metadata": {"name": "view"}, "roleRef": role, "subjects": [subject]});
    app.api
        .post(&format!("/apis/rbac.authorization.k8s.io/v1/namespaces/{}/rolebindings", app.namespace), binding)
        .ok();
    let token = app.api.post(&app.path("serviceaccounts/default/token"), json!({"spec": {}})).ok();
    let kubeconfig =
        plane::kubeconfig(&WORLD.plane.scratch, &app.namespace, &WORLD.plane.url, text(&token["status"]["token"]));
    wait_until("the role is bound", || Api::new(&kubeconfig).get(&app.path("pods")).is_ok());
    kubeconfig
}

/// A namespace whose new pods are bound to a node that has the namespace's name.
fn create_namespace_with_node() -> App<'static> {
    publish_settings();
    let app = WORLD.opted_in();
    add_node(app.api, &app.namespace, "spare");
    let labels = json!({"metadata": {"labels": {"kubernetes.io/hostname": app.namespace, "disk": app.namespace}}});
    app.api.patch(&format!("/api/v1/nodes/{}", app.namespace), labels);
    WORLD.kubelet.with(&app.namespace, |namespace| namespace.target_node = Some(app.namespace.clone()));
    app
}

#[test]
fn plan_from_manifests_agrees_with_the_webhook_and_with_the_cluster() {
    publish_settings();
    let (app, objects) = (WORLD.opted_in(), build_all_objects());
    let path = WORLD.plane.scratch.write(&format!("{}.json", app.namespace), Value::from(&*objects).to_string());
    let forecast = get_plan(&app, &["-f", &path, "--drain-delay", "3s", "--deadline", "60s"]);

    add_node(app.api, &app.namespace, AGENT_ROLE);
    apply_objects(&app, &objects);
    // The test's control plane has no CronJob controller.
    let namespace_path = format!("/apis/batch/v1/namespaces/{}", app.namespace);
    let cron_job = app.api.get(&format!("{namespace_path}/cronjobs/nightly")).ok();
    let uid = &cron_job["metadata"]["uid"];
    let owner = json!({"apiVersion": "batch/v1", "kind": "CronJob", "name": "nightly", "uid": uid, "controller": true});
    let metadata = json!({"name": "nightly-1", "ownerReferences": [owner]});
    app.api
        .post(
            &format!("{namespace_path}/jobs"),
            json!({"metadata": metadata, "spec": cron_job["spec"]["jobTemplate"]["spec"]}),
        )
        .ok();

    for (Workload { name, .. }, ..) in list_cases() {
        wait_until(&format!("{name} has a pod"), || !list_pods(&app, name).is_empty());
        let (pod, gets) = (list_pods(&app, name).remove(0), &find_entry(&forecast, name)["gets"]);
        let hook = &pod["spec"]["containers"][0]["lifecycle"]["preStop"];
        let record: Value =
            serde_json::from_str(text(&pod["metadata"]["annotations"]["gracedelete.io/shutdown-record"]))
                .unwrap_or_default();
        let added_seconds = record["addedSeconds"].as_i64().filter(|seconds| *seconds > 0);
        assert_eq!(gets["sleepSeconds"].as_i64(), added_seconds, "{name}: {hook}");
        assert_eq!(gets["gracePeriodSeconds"], pod["spec"]["terminationGracePeriodSeconds"], "{name}");
        assert_eq!(gets["id"] == "sidecar", pod["spec"]["initContainers"][0]["name"] == "gracedelete-wait", "{name}");
        assert_eq!(gets["id"] == "excluded", pod["metadata"]["labels"][PROTECTED].is_null(), "{name}");
    }

    let plan = get_plan(&app, &[]);
    assert_eq!(plan["settings"]["source"], "installed");
    assert_eq!((list_entries(&plan).len(), &find_entry(&plan, "nightly")["pods"]), (list_cases().len(), &json!(1)));
    for (Workload { name, .. }, ..) in list_cases() {
        for field in ["kind", "gets", "gains", "deleteWaitsFor", "evictionWaitsFor", "risks"] {
            assert_eq!(find_entry(&plan, name)[field], find_entry(&forecast, name)[field], "{name}: {field}");
        }
    }
}

#[test]
fn printed_patch_command_is_accepted_and_removes_its_risk() {
    let app = WORLD.namespace(json!({}));
    let cases = list_cases().into_iter().filter(|(workload, ..)| PATCHED_NAMES.contains(&workload.name));
    apply_objects(&app, &cases.flat_map(|(workload, ..)| workload.build_objects()).collect::<Vec<_>>());
    let plan = get_plan(&app, &[]);
    PATCHED_NAMES.iter().for_each(|name| run_patch_command(&app, &find_entry(&plan, name)["risks"][0]));
    let plan = get_plan(&app, &[]);
    for name in PATCHED_NAMES {
        assert_eq!(find_entry(&plan, name)["risks"], json!([]), "{name}");
    }
}

#[test]
fn replica_without_a_readiness_probe_is_at_risk_until_it_is_patched() {
    publish_settings();
    let app = WORLD.deployment(1);
    let plan = get_plan(&app, &[]);
    let risks = &find_entry(&plan, "web")["risks"];
    assert_eq!(list_ids(risks), ["no-readiness-probe"]);
    let (exit_code, output) = WORLD.cli(&["plan", "-n", &app.namespace, "--fail-on-risk"]);
    assert!(exit_code == 3 && output.contains("1 workload, 1 at risk."), "{output}");

    run_patch_command(&app, &risks[0]);
    wait_until("a pod has the probe", || {
        app.count_pods(|pod| pod["spec"]["containers"][0]["startupProbe"]["tcpSocket"]["port"] == 80) == 1
    });
    assert_eq!(WORLD.cli(&["plan", "-n", &app.namespace, "--fail-on-risk"]).0, 0);
}

#[test]
fn workloads_without_pods_are_listed_and_a_finished_job_is_not() {
    let app = WORLD.opted_in();
    app.exhaust_pod_quota(0);
    let kinds =
        [("Deployment", "idle", 0), ("Deployment", "web", 2), ("StatefulSet", "db", 2), ("CronJob", "nightly", 0)];
    let mut workloads = kinds.map(|(kind, name, replicas)| Workload::new(kind, name, replicas)).to_vec();
    workloads.push(Workload::new("Job", "finished", 0).with_spec(json!({"completions": 0})));
    apply_objects(&app, &workloads.iter().flat_map(Workload::build_objects).collect::<Vec<_>>());
    let expected = json!([
        ["StatefulSet", "db", ["pods-not-created"]],
        ["Deployment", "idle", []],
        ["CronJob", "nightly", ["cut-short"]],
        ["Deployment", "web", ["pods-not-created"]],
    ]);
    let summarize = |entry: &Value| json!([entry["kind"], entry["name"], list_ids(&entry["risks"])]);
    wait_until("the controllers have reported", || {
        list_entries(&get_plan(&app, &[])).iter().map(summarize).collect::<Value>() == expected
    });
    assert!(text(&find_entry(&get_plan(&app, &[]), "db")["risks"][0]["message"]).contains("exceeded quota"));
}

#[test]
fn sole_replica_pinned_to_the_drained_node_goes_down_after_the_deadline() {
    let app = create_namespace_with_node();
    let deploy = |name, node_selector: Value| {
        let workload = Workload::new("Deployment", name, 1).with_pod_spec(json!({"nodeSelector": node_selector}));
        apply_objects(&app, &workload.with_annotation(DEADLINE, "10s").build_objects());
    };
    deploy("by-hostname", json!({"kubernetes.io/hostname": app.namespace}));
    deploy("by-label", json!({"disk": app.namespace}));
    app.settle(2);
    let plan = get_plan(&app, &["--node", &app.namespace]);
    for drain in ["by-hostname", "by-label"].map(|name| &find_entry(&plan, name)["drain"]) {
        assert_eq!((&drain["id"], &drain["seconds"]), (&json!("down"), &json!(10 + 3)), "{drain}");
        assert!(text(&drain["message"]).contains("no other schedulable node"), "{drain}");
    }
    assert!(WORLD.cli(&["plan", "--node", &app.namespace]).1.contains("2 going down"));
    let viewer_plan = get_plan(&app, &["--node", &app.namespace, "--kubeconfig", &create_viewer(&app)]);
    assert_eq!(find_entry(&viewer_plan, "by-hostname")["drain"]["id"], "down");

    app.set_fate(Fate::Unschedulable);
    let pod = app.first();
    assert_eq!(pod.evict().code, 429);
    pod.drain();
    assert!(!list_pods(&app, "by-hostname").iter().any(is_ready));
}

#[test]
fn drain_forecast_names_the_workloads_that_block_wait_and_go_down() {
    let app = create_namespace_with_node();
    let (deployment, stateful_set) =
        (|name| Workload::new("Deployment", name, 1), |name| Workload::new("StatefulSet", name, 1));
    let cases = [
        (stateful_set("queue").with_budget(json!({"minAvailable": 1})), "blocks"),
        (Workload::new("Pod", "bare-pod", 1), "down"),
        (stateful_set("postgres"), "down"),
        (deployment("worker").without_service(), "down"),
        (Workload::new("Job", "migration", 0), "cut-short"),
        (Workload::new("Job", "backup", 0).with_annotation(HOLD, ""), "waits"),
        (deployment("sole-api").with_budget(json!({"minAvailable": 1})), "waits"),
        (deployment("web"), "waits"),
    ];
    apply_objects(&app, &cases.iter().flat_map(|(workload, _)| workload.build_objects()).collect::<Vec<_>>());
    app.settle(cases.len());
    WORLD.wait_for_watches();
    let plan = get_plan(&app, &["--node", &format!("node/{}", app.namespace)]);
    assert!(plan["drain"].is_null() && list_entries(&plan)[0]["name"] == "queue", "{plan:#}");

    app.set_fate(Fate::Starting);
    for (Workload { name, .. }, outcome) in cases {
        assert_eq!(find_entry(&plan, name)["drain"]["id"], outcome, "{name}");
        let pod_name = list_pods(&app, name)[0]["metadata"]["name"].take();
        let reply = app.api.evict(&app.path(&format!("pods/{}", text(&pod_name))));
        assert_eq!(reply.code, if ["blocks", "waits"].contains(&outcome) { 429 } else { 201 }, "{name}: {reply:?}");
    }
}

#[test]
fn drain_estimate_counts_parallel_replacements() {
    publish_settings();
    let (app, _) = WORLD.deploy_on_own_node(7, json!({"strategy": {"rollingUpdate": {"maxSurge": 2}}}));
    app.wait_for_allowed_disruptions(&app.budget("web", json!({"maxUnavailable": 1})), 1);
    let estimate_wait = |replace_first| {
        let plan = get_plan(&app, &["--node", &app.namespace, "--replace-first", replace_first]);
        assert_eq!(plan["drain"]["seconds"], find_entry(&plan, "web")["drain"]["seconds"]);
        plan["drain"]["seconds"].as_i64().unwrap() - 3
    };
    // After the first eviction, six pods take six start-ups one at a time, and two with two extra replacements.
    let (serial_seconds, parallel_seconds) = (estimate_wait("false"), estimate_wait("auto"));
    assert!(serial_seconds >= 6 * 5 && serial_seconds == 3 * parallel_seconds, "{serial_seconds} {parallel_seconds}");
}

#[test]
fn viewer_of_one_namespace_gets_the_default_settings_and_is_told_so() {
    let mut app = WORLD.namespace(json!({}));
    app.expose(json!({}));
    app.deploy("Deployment", 2, annotated(json!({REPLACE_FIRST: "true"})));
    let kubeconfig = create_viewer(&app);
    let plan = get_plan(&app, &["--kubeconfig", &kubeconfig]);
    let web = find_entry(&plan, "web");
    assert_eq!((&web["gets"]["sleepSeconds"], &web["optedIn"]), (&json!(15), &json!(false)));
    assert_eq!(list_ids(&web["deleteWaitsFor"]), ["replacement"]);
    let (_, output) = WORLD.cli(&["plan", "-n", &app.namespace, "--kubeconfig", &kubeconfig]);
    assert!(output.starts_with("Settings: the defaults, as reading gracedelete's Deployment is forbidden"), "{output}");
    assert!(output.contains(&format!("kubectl label namespace {} {ENABLED}=true", app.namespace)), "{output}");
    let (exit_code, output) = WORLD.cli(&["plan", "-A", "--kubeconfig", &kubeconfig]);
    assert!(exit_code == 1 && output.contains("forbidden"), "{output}");
}

#[test]
fn plan_works_before_the_install() {
    let world = World::without_chart(Setup::default());
    let mut app = world.namespace(json!({}));
    app.expose(json!({}));
    app.deploy("Deployment", 2, json!({}));
    let plan = get_plan(&app, &["-A"]);
    assert_eq!(plan["settings"]["why"], "gracedelete's Deployment was not found");
    assert_eq!(find_entry(&plan, "web")["gets"]["sleepSeconds"], 15);
}

#[test]
fn shared_budget_counts_the_replicas_of_every_workload() {
    let mut app = WORLD.namespace(json!({}));
    app.deploy("StatefulSet", 2, json!({}));
    apply_objects(&app, &Workload::new("StatefulSet", "other", 1).build_objects());
    app.settle(3);
    for (min_available, is_blocked) in [(3, true), (2, false)] {
        let budget = app.budget("both", json!({"minAvailable": min_available, "selector": {"matchLabels": null}}));
        wait_until("the budget counts all pods", || app.api.get(&budget).body["status"]["currentHealthy"] == 3);
        let plan = get_plan(&app, &[]);
        assert_eq!(list_ids(&find_entry(&plan, "web")["risks"]).contains(&"budget-blocks-drains"), is_blocked);
        assert_eq!(app.first().evict().code, if is_blocked { 429 } else { 201 });
    }
}

#[test]
fn plan_only_reads_even_with_an_administrators_permissions() {
    const CALLER: usize = usize::MAX - 1;
    let app = WORLD.deployment(1);
    let scratch = &WORLD.plane.scratch;
    let url = WORLD.proxy.listen(CALLER, Api::new(&plane::kubeconfig(scratch, "plan-anonymous", &WORLD.plane.url, "")));
    let admin: Value = serde_json::from_str(&std::fs::read_to_string(&WORLD.plane.kubeconfig).unwrap()).unwrap();
    let kubeconfig = plane::kubeconfig(scratch, "plan-admin", &url, text(&admin["users"][0]["user"]["token"]));
    let node = app.first().read()["spec"]["nodeName"].take();
    for args in [&["-A"][..], &["-n", &app.namespace], &["--node", text(&node)]] {
        let (exit_code, output) = WORLD.cli(&[&["plan", "--kubeconfig", &kubeconfig], args].concat());
        assert!(exit_code == 0 && output.contains("deployment/web"), "{output}");
    }
    let calls = WORLD.proxy.calls().into_iter().filter(|call| call.replica == CALLER);
    assert_eq!(BTreeSet::from_iter(calls.map(|call| call.method.to_string())), ["GET".to_owned()].into());
}

#[test]
fn unknown_node_or_namespace_is_an_error() {
    assert_eq!(WORLD.cli(&["plan", "--node", "nodes/Typo"]), (1, "error: there is no node named typo\n".into()));
    assert_eq!(WORLD.cli(&["plan", "-n", "typo"]), (1, "error: there is no namespace named typo\n".into()));
}
