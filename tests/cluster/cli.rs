//! `status`, `release`, `cancel` and `doctor`, the kubectl plugin, and errors.

use std::{
    collections::BTreeSet,
    io::{BufRead, BufReader},
    process::{Child, Command, Stdio},
    sync::mpsc,
};

use gracedelete::cli::doctor::rights::{self, Reach};
use serde_json::{Value, json};

use crate::{
    WORLD,
    harness::{
        WAIT_TIMEOUT,
        api::{Api, items, text},
        app::*,
        chart,
        kubelet::{Fate, add_node},
        plane,
        process::free_port,
        tools, wait_until,
    },
};

/// Applies the chart's Deployment, which has the settings, with no pods: the harness runs those itself.
pub fn publish_settings() {
    let deployment = chart::find(&WORLD.render(json!({})), "Deployment", "gracedelete").clone();
    WORLD.api.apply(&merged(deployment, json!({"spec": {"replicas": 0}})));
}

fn outcome(command: &mut Command) -> (i32, String) {
    let output = command.output().unwrap();
    (output.status.code().unwrap(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

fn rows(app: &App, more: &[&str]) -> Vec<Value> {
    let (code, said) = WORLD.cli(&[&["status", "-n", &app.namespace, "-o", "JSON"], more].concat());
    assert_eq!(code, 0, "{said}");
    items(&serde_json::from_str::<Value>(&said).unwrap()["items"]).into()
}

/// A running `status --watch`.
struct Watch {
    child: Child,
    lines: mpsc::Receiver<String>,
}

impl Watch {
    fn start(app: &App, more: &[&str]) -> Self {
        let args = [&["status", "-w", "-n", &app.namespace], more].concat();
        let mut child = WORLD.command(&args).stdout(Stdio::piped()).spawn().unwrap();
        let (out, (sender, lines)) = (BufReader::new(child.stdout.take().unwrap()), mpsc::channel());
        std::thread::spawn(move || out.lines().map_while(Result::ok).try_for_each(|line| sender.send(line)));
        Self { child, lines }
    }

    /// The next line that has these words.
    #[track_caller]
    fn line(&self, words: &str) -> String {
        let mut lines = std::iter::from_fn(|| self.lines.recv_timeout(WAIT_TIMEOUT).ok());
        lines.find(|line| line.contains(words)).expect(words)
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        self.child.kill().and_then(|()| self.child.wait()).unwrap();
    }
}

#[test]
fn status_says_who_asked_what_is_awaited_and_for_how_long() {
    let app = WORLD.stateful_set(2);
    let status = |more: &[&str]| WORLD.cli(&[&["status", "-n", &app.namespace], more].concat());
    assert!(status(&[]).1.starts_with("No recorded delete or eviction is waiting"));
    app.first().hold_and_evict();
    let (code, table) = status(&[]);
    assert_eq!((code, table.lines().count()), (0, 2), "{table}");
    assert!(["web-0", "Draining", "eviction", "admin", HOLD].iter().all(|cell| table.contains(cell)), "{table}");
    assert!(!table.to_lowercase().contains("budget"), "{table}");
    let row = rows(&app, &[]).remove(0);
    assert!(row["waitingFor"] == json!([HOLD]) && row["secondsLeft"].as_u64().unwrap() <= 60, "{row}");
    let fields = ["blocked", "by", "name", "namespace", "phase", "request", "secondsLeft", "since", "waitingFor"];
    assert_eq!(BTreeSet::from_iter(row.as_object().unwrap().keys().map(|key| &**key)), fields.into());
    assert!(!status(&["-l", "app=other"]).1.contains("web-0"));
    assert_eq!(status(&["-l", "not a selector"]).0, 1);
    assert!(WORLD.cli(&["status", "-A"]).1.contains(&app.namespace));
}

#[test]
fn status_of_a_named_pod_answers_for_that_pod_alone() {
    let app = WORLD.stateful_set(3);
    app.pods()[..2].iter().for_each(Pod::hold_and_evict);
    assert_eq!(rows(&app, &["Pod/WEB-1"]).iter().map(|row| text(&row["name"])).collect::<Vec<_>>(), ["web-1"]);
    assert_eq!(
        WORLD.cli(&["status", "web-2", "-n", &app.namespace]),
        (0, "pod/web-2 has no recorded delete or eviction\n".into())
    );
    let (code, said) = WORLD.cli(&["status", "web-0", "nobody", "-n", &app.namespace]);
    assert!(code == 1 && said.contains("Draining") && said.contains("pod/nobody: not found"), "{said}");
}

#[test]
fn status_watch_keeps_its_columns_and_counts_down() {
    let app = WORLD.app("Deployment", 1, annotated(json!({DEADLINE: "10m"})));
    let (pod, watch) = (app.first(), Watch::start(&app, &[]));
    let header = watch.line("PHASE");
    let cell = |line: &str, name: &str| {
        let at = header.find(name).unwrap();
        assert!(line[..at].ends_with("   "), "{header}\n{line}");
        line[at..].split("   ").next().unwrap().to_owned()
    };
    pod.detach();
    let line = watch.line("Unschedulable");
    assert_eq!(
        [cell(&line, "PHASE"), cell(&line, "REQUEST"), cell(&line, "BY")],
        ["AwaitingReplacement", "eviction", "admin"]
    );
    assert!(cell(&line, "WAITING FOR").starts_with("replacement: "), "{line}");
    app.set_fate(Fate::Run);
    pod.drain();
    assert_eq!(cell(&watch.line("Deleted"), "PHASE"), "Deleted");

    let pod = app.run(json!({"metadata": {"labels": {"app": "other"}}}));
    pod.hold_and_evict();
    let watch = Watch::start(&app, &[&pod.name, "-o", "json"]);
    let left = || serde_json::from_str::<Value>(&watch.line("Draining")).unwrap()["secondsLeft"].as_u64().unwrap();
    let (first, second) = (left(), left());
    assert!(second < first, "{first}s, then {second}s");
}

#[test]
fn status_lists_a_terminating_pod_whose_sidecar_waits() {
    let app = WORLD.opted_in();
    // The simulated kubelet would end a terminating pod at once, so its own delete is denied.
    let (name, api) = (&app.namespace, "admissionregistration.k8s.io/v1");
    let rule = json!({"apiGroups": [""], "apiVersions": ["v1"], "operations": ["DELETE"], "resources": ["pods"]});
    let only = json!({"matchLabels": {"kubernetes.io/metadata.name": name}});
    let policy = json!({
        "matchConstraints": {"resourceRules": [rule], "namespaceSelector": only},
        "validations": [{"expression": "!request.userInfo.username.startsWith('system:node:')"}],
    });
    let binding = json!({"policyName": name, "validationActions": ["Deny"]});
    for (kind, spec) in [("ValidatingAdmissionPolicy", policy), ("ValidatingAdmissionPolicyBinding", binding)] {
        app.api.apply(&json!({"apiVersion": api, "kind": kind, "metadata": {"name": name}, "spec": spec}));
    }
    let annotations = json!({"gracedelete.io/wait-for": "http://localhost:8080/idle", DEADLINE: "10m"});
    let (waiting, plain) = (app.run(json!({"metadata": {"annotations": annotations}})), app.run(json!({})));
    let kubelet = app.api.as_user("system:node:simulated");
    wait_until("the policy is in force", || !kubelet.delete_with(&plain.path, json!({"dryRun": ["All"]})).is_ok());
    assert!(waiting.delete().is_ok() && plain.delete().is_ok());

    let [row] = &rows(&app, &[])[..] else { panic!("only the pod with the sidecar is listed") };
    assert_eq!((text(&row["name"]), text(&row["phase"])), (&*waiting.name, "Terminating"));
    assert_eq!(row["waitingFor"], json!(["http://localhost:8080/idle"]));
    assert!((300..=600).contains(&row["secondsLeft"].as_u64().unwrap()), "{row}");
}

#[test]
fn status_lists_a_pod_with_no_record_while_its_budget_blocks_a_drain() {
    let mut app = WORLD.namespace(json!({}));
    add_node(app.api, &app.namespace, "spare");
    app.deploy("StatefulSet", 1, json!({"template": {"spec": {"nodeName": app.namespace}}}));
    app.settle(1);
    let (budget_path, watch) = (app.budget("web", json!({"minAvailable": 1})), Watch::start(&app, &[]));
    watch.line("PHASE");
    assert!(rows(&app, &[]).is_empty());

    WORLD.cordon_node(&format!("/api/v1/nodes/{}", app.namespace));
    assert_eq!(app.first().evict().code, 429);
    for args in [&[][..], &["web-0"]] {
        let [row] = &rows(&app, args)[..] else { panic!("expected one row for {args:?}") };
        assert_eq!(text(&row["phase"]), "EvictionBlocked");
        assert!(text(&row["blocked"]).contains("budget web") && row["secondsLeft"].is_null(), "{row}");
    }
    assert!(watch.line("EvictionBlocked").contains(&format!("node {} is cordoned", app.namespace)));
    app.api.delete(&budget_path).ok();
    assert!(watch.line("Unblocked").starts_with("web-0"));
}

#[test]
fn status_names_exhausted_budgets_to_a_user_who_may_not_list_nodes() {
    let app = WORLD.stateful_set(1);
    app.budget("web", json!({"minAvailable": 1}));
    let (version, metadata) = ("rbac.authorization.k8s.io/v1", json!({"name": "viewer", "namespace": app.namespace}));
    let rule = json!({"apiGroups": ["", "policy"], "resources": ["pods", "poddisruptionbudgets"], "verbs": ["list"]});
    app.api.apply(&json!({"apiVersion": version, "kind": "Role", "metadata": metadata, "rules": [rule]}));
    app.api.apply(&json!({
        "apiVersion": version, "kind": "RoleBinding", "metadata": metadata, "roleRef": {"kind": "Role", "name": "viewer"},
        "subjects": [{"kind": "ServiceAccount", "name": "default", "namespace": app.namespace}],
    }));
    let token = app.api.post(&app.path("serviceaccounts/default/token"), json!({"spec": {}})).ok();
    let kubeconfig =
        plane::kubeconfig(&WORLD.plane.scratch, &app.namespace, &WORLD.plane.url, text(&token["status"]["token"]));
    wait_until("the role is bound", || Api::new(&kubeconfig).get(&app.path("pods")).is_ok());

    let (code, output) = WORLD.cli(&["status", "--kubeconfig", &kubeconfig, "-n", &app.namespace]);
    assert!(code == 0 && output.contains("cannot list nodes"), "{output}");
    assert!(output.contains(&format!("{}/web", app.namespace)), "{output}");
    let (code, output) = WORLD.cli(&["history", "--kubeconfig", &kubeconfig, "-n", &app.namespace]);
    assert!(code == 1 && output.contains("cannot read ConfigMap gracedelete") && output.contains("403"), "{output}");
}

#[test]
fn status_lists_a_detached_pod_that_has_no_record() {
    let app = WORLD.app("Deployment", 1, build_deadline_spec("10m"));
    let pod = app.first();
    pod.detach();
    app.deny_requests("UPDATE", "pods", |_| true);
    assert_eq!(WORLD.cli(&["cancel", &pod.name, "-n", &app.namespace]).0, 0);
    let [row] = &rows(&app, &[])[..] else { panic!("expected one row") };
    assert_eq!((text(&row["name"]), text(&row["phase"])), (&*pod.name, "Detached"));
}

#[test]
fn release_ends_a_hold_and_the_caller_deletes_with_the_whole_grace_period() {
    let app = WORLD.app("StatefulSet", 2, annotated(json!({DEADLINE: "10m"})));
    let pod = app.first();
    pod.hold_and_evict();
    let (code, said) = WORLD.cli(&["release", "web-0", "web-1", "-n", &app.namespace]);
    assert_eq!(code, 0, "{said}");
    assert_eq!(
        said,
        "pod/web-0 released; it is deleted when admin retries the request\npod/web-1 has no recorded delete or eviction\n"
    );
    assert!(!pod.is_deleted());
    assert_eq!(pod.evict().code, 201);
    pod.await_deletion();
    assert_eq!(pod.history().grace_seconds, pod.history().pod["spec"]["terminationGracePeriodSeconds"].as_i64());
}

#[test]
fn release_ends_the_wait_for_a_replacement() {
    let app = WORLD.app("Deployment", 1, annotated(json!({DEADLINE: "10m"})));
    let pod = app.first();
    pod.detach();
    assert_eq!(WORLD.cli(&["release", &pod.name, "-n", &app.namespace]).0, 0);
    assert_eq!(pod.evict().code, 201);
}

#[test]
fn cancel_restores_a_pod_exactly() {
    let app = WORLD.stateful_set(1);
    let pod = app.first();
    pod.hold(true);
    let before = pod.appearance();
    pod.hold_and_evict();
    let (code, said) = WORLD.cli(&["cancel", "pod/web-0", "nobody", "-n", &app.namespace]);
    assert!(code == 1 && said.contains("pod/web-0 restored") && said.contains("nobody: not found"), "{said}");
    pod.await_appearance(&before);
}

#[test]
fn cancel_makes_a_detached_pod_rejoin_its_replica_set() {
    let app = WORLD.app("Deployment", 1, annotated(json!({DEADLINE: "10m"})));
    let pod = app.first();
    pod.detach();
    let (code, said) = WORLD.cli(&["cancel", &pod.name, "-n", &app.namespace]);
    assert!(code == 0 && said.contains("restored"), "{said}");
    app.settle(1);
    assert!(pod.owner() == "ReplicaSet" && !pod.is_deleted());
}

#[test]
fn doctor_makes_every_check_with_the_rights_of_the_hooks() {
    publish_settings();
    let output = WORLD.hook("test");
    let said = String::from_utf8(output.stdout).unwrap();
    assert!(output.status.success() && said.contains("ok    settings") && said.contains(" pods "), "{said}");
}

#[test]
fn doctor_asks_for_exactly_the_rights_that_the_chart_gives() {
    for mode in ["standalone", "kusionstack"] {
        let (objects, mut given) = (chart::render(&json!({"mode": mode})), BTreeSet::new());
        for (kind, named) in [("ClusterRole", Reach::Named), ("Role", Reach::Own)] {
            for rule in items(&chart::find(&objects, kind, "gracedelete")["rules"]) {
                let reach = if rule["resourceNames"].is_null() { Reach::All } else { named };
                for resource in items(&rule["resources"]) {
                    let right = |verb| (reach, text(&rule["apiGroups"][0]), text(resource), text(verb));
                    given.extend(items(&rule["verbs"]).iter().map(right));
                }
            }
        }
        let asked = rights::needed(mode == "standalone").map(|it| (it.reach, it.group, it.resource, it.verb));
        assert_eq!(BTreeSet::from_iter(asked), given, "{mode}");
    }
}

#[test]
fn kubectl_runs_the_binary_as_a_plugin_with_flags_on_either_side_of_the_command() {
    let (app, folder) = (WORLD.opted_in(), tempfile::tempdir().unwrap());
    std::os::unix::fs::symlink(env!("CARGO_BIN_EXE_gracedelete"), folder.path().join("kubectl-gracedelete")).unwrap();
    let kubectl = |args: &[&str]| {
        let mut command = Command::new(tools::path("kubectl"));
        command.env_clear().env("PATH", folder.path()).env("HOME", folder.path());
        outcome(command.arg("gracedelete").args(args))
    };
    let help = kubectl(&["--help"]).1;
    assert!(help.contains("Usage: kubectl gracedelete [OPTIONS] <COMMAND>") && !help.contains("  webhook"), "{help}");
    let (code, usage) = kubectl(&["release"]);
    assert!(code == 2 && usage.contains("Usage: kubectl gracedelete release"), "{usage}");
    assert!(WORLD.cli(&["--help"]).1.contains("Usage: gracedelete [OPTIONS]"));

    let (name, file) = (&*app.namespace, format!("--kubeconfig={}", WORLD.plane.kubeconfig));
    let spellings: [&[&str]; 5] = [
        &["status", "-n", name, "--context", "test"],
        &["--context", "test", "-n", name, "status"],
        &[&format!("--namespace={name}"), "-o", "table", "status"],
        &[&format!("-n{name}"), "status"],
        &["-n", "plan", "status", "--namespace", name],
    ];
    for args in spellings {
        let expected = format!("No recorded delete or eviction is waiting in the namespace {name}.\n");
        assert_eq!(kubectl(&[&[&*file], args].concat()), (0, expected), "{args:?}");
    }
}

#[test]
fn an_error_is_one_line_that_says_its_cause_once() {
    let scratch = &WORLD.plane.scratch;
    let missing = scratch.path.join("missing").display().to_string();
    let closed = plane::kubeconfig(scratch, "closed", &format!("https://127.0.0.1:{}", free_port()), "");
    let broken = scratch.write("broken.kubeconfig", "users: [{user: {token: s3cret}}\nclusters: 7");
    let cases: [(&str, &[&str], &str); 6] = [
        (&missing, &["status"], "No such file or directory"),
        (&closed, &["status", "--kubeconfig", &missing], "No such file or directory"),
        (&closed, &["plan"], "Connection refused"),
        (&closed, &["release", "web-0"], "Connection refused"),
        (&closed, &["status", "--context", "typo"], "typo"),
        (&broken, &["doctor"], "failed to parse"),
    ];
    for (kubeconfig, args, cause) in cases {
        let (code, said) =
            outcome(WORLD.command(args).env("KUBECONFIG", kubeconfig).env_remove("KUBERNETES_SERVICE_HOST"));
        assert_eq!((code, said.lines().count(), said.matches(cause).count()), (1, 1, 1), "{args:?}: {said}");
        assert!(said.starts_with("error: ") && !said.contains("s3cret"), "{said}");
    }
}

#[test]
fn the_token_and_the_key_are_in_no_log_metric_or_message() {
    let app = WORLD.stateful_set(1);
    app.first().hold_and_evict();
    let mut said = format!("{:?}", app.first().evict());
    said += &WORLD.logs();
    said += &WORLD.cli(&["doctor", "-o", "json"]).1;
    said += &WORLD.cli(&["plan", "-A", "-o", "json"]).1;
    (0..4).for_each(|n| said += &WORLD.replica(n / 2).admin(n % 2, "/metrics"));
    assert!(said.contains("gracedelete_verdicts_total") && WORLD.logs().contains(&app.namespace));
    assert!(!said.contains(&WORLD.secret("token")));
    assert!(!said.contains(WORLD.secret("tls.key").lines().nth(1).unwrap()));
}
