//! Seeded mutation fuzzing of the parsers, and of the rules on whatever the parsers let through.
//!
//! `GRACEDELETE_FUZZ_CASES` sets the cases per test. `GRACEDELETE_SEED` replays one.

#[path = "simulation/patch.rs"]
mod patch;

use std::{
    cell::Cell,
    panic::{AssertUnwindSafe, catch_unwind},
};

use base64::prelude::{BASE64_STANDARD, Engine};
use chrono::{SubsecRound, TimeDelta};
use fastrand::Rng;
use gracedelete::{
    cluster::{install::Stage, objects::Kind},
    config::{
        duration,
        settings::{DrainBy, ReplaceFirst, Settings},
        shell_images::{self, ShellImages},
        wait_for,
    },
    deletion::{
        admission,
        api_results::{ApiResults, DryRunResult},
        caller::{AdmissionAttributes, Verb},
        kusionstack,
        message::Waiting,
        patch::{PodPatch, PodWrite},
        reconcile::{Action, reconcile_pod},
        throttle::{self, TimestampState},
        verdict::{Code, SideEffect},
    },
    injection::mutation::{Mutation, mutate_pod},
    model::{
        Time,
        budget::{Budget, Limit},
        history::History,
        hook::PreStop,
        keys,
        node::Node,
        pod::{Condition, Owner, OwnerKind, Pod, Record},
        record::{Client, DeletionRecord, Phase, Replacement, SkipCause, Startup},
        record_format,
        resources::Quantity,
        service::Service,
        snapshot::ClusterSnapshot,
        workload::{Amount, RollingUpdate, StatefulSet, Strategy, Workload},
    },
    sidecar::report::WaitReport,
    webhook::review::{self, Answer, Review},
};
use serde_json::{Value, json};
use strum::VariantNames;

const CASES: u64 = 4000;

/// As 0.1.0 stored it. Pods carry their records across an upgrade, so it must stay readable.
const RECORD_V1: &str = r#"{"v":1,"uid":"5d1c","by":"ann","delete":true,"evict":true,"scaleDown":true,"granted":true,"detach":true,"graceSeconds":20,"waiters":["delete by ann"],"blocked":"budget web allows no disruption now","phaseSince":"2027-01-15T07:59:45.250Z","deadline":"2027-01-15T08:00:55.125Z","drainDelayMs":15000}"#;

/// Every field that 0.2.0 stored.
const RECORD_V2: &str = r#"{"v":2,"uid":"5d1c","by":"ann","evict":true,"deleteSince":"2027-01-15T07:59:41.500Z","owner":true,"asked":"2027-01-15T07:59:55Z","denied":"Detach","phaseSince":"2027-01-15T07:59:45.250Z","gateClosed":true,"until":"2027-01-15T08:01:30Z","replacement":{"name":"web-7c9-k4","unschedulable":"0/3 nodes are available","failing":"ImagePullBackOff","ready":["2027-01-15T07:59:58Z","2027-01-15T08:00:13Z"]},"blocked":"budget web allows no disruption now","deadline":"2027-01-15T08:00:55.125Z","drainDelayMs":15000}"#;

/// The fields that 0.3.0 has added to the same format.
const ADDED_RECORD_FIELDS: &str =
    r#"{"held":true,"queued":true,"callLimited":true,"waiver":"ManualRelease","timeoutMs":75000}"#;

#[rustfmt::skip]
const ODD_TEXTS: &[&str] = &[
    "", " ", "0", "-1", "true", "False", "True", "\0", "a\r\nb", "\u{1b}[2J", "\u{85}\u{202e}", "１０s", "-",
    "720h", "721h", "1ns", "0.0000000001s", "1.5.s", ".s", "1µs", "2562047h47m16.854775807s", "99999999999999999999h",
    "9223372036854775807", "-9223372036854775808", "1800000059000000000", "15",
    "0000-01-01T00:00:00Z", "1970-01-01T00:00:00Z", "9999-12-31T23:59:59-23:59", "2027-01-15T07:59:60.999999999Z",
    "+262142-12-31T23:59:59Z", "-262143-01-01T00:00:00Z", "2027-01-15T08:59:59Z",
    "Pending", "Failed", "Deployment", "DaemonSet", "Job", keys::SERVING, keys::DELETE_REQUESTED, keys::SIDECAR,
];

fn time(text: &str) -> Time {
    text.parse().unwrap()
}

fn now() -> Time {
    time("2027-01-15T08:00:00.123456789Z")
}

fn pick<T, const N: usize>(rng: &mut Rng, choices: [T; N]) -> T {
    rng.choice(choices).unwrap()
}

/// Runs `case` on each seed. A case returns whether its input parsed, and both kinds must be common.
fn fuzz(case: impl Fn(&mut Rng) -> bool) {
    let setting = |name| std::env::var(name).ok().map(|text| text.parse::<u64>().expect("a number"));
    let all = 0..setting("GRACEDELETE_FUZZ_CASES").unwrap_or(CASES);
    let (mut parsed, mut cases) = (0, 0);
    for seed in setting("GRACEDELETE_SEED").map_or(all, |seed| seed..seed + 1) {
        let result = catch_unwind(AssertUnwindSafe(|| case(&mut Rng::with_seed(seed))));
        parsed += u64::from(result.unwrap_or_else(|_| panic!("replay with GRACEDELETE_SEED={seed}")));
        cases += 1;
    }
    println!("{parsed} of {cases} cases parsed");
    assert!(cases < CASES || (cases / 20..cases * 19 / 20).contains(&parsed), "the mutations are one-sided");
}

fn odd_text(rng: &mut Rng) -> String {
    match rng.u8(..10) {
        0 => pick(rng, ["é", "x", "9", "🦀\n", "1h"]).repeat(rng.usize(..2000)),
        _ => rng.choice(ODD_TEXTS).unwrap().to_string(),
    }
}

fn odd_number(rng: &mut Rng) -> Value {
    json!(pick(rng, [0, 1, -1, i64::MAX, i64::MIN, i32::MAX.into(), u32::MAX.into()]))
}

/// Swaps or drops one value, mostly for another of its type, as those get past the parser.
fn distort(value: &mut Value, rng: &mut Rng) {
    match value {
        Value::Object(map) if !map.is_empty() && rng.u8(..30) > 0 => {
            let key = rng.choice(map.keys()).unwrap().clone();
            if rng.u8(..12) == 0 { drop(map.remove(&key)) } else { distort(&mut map[&key], rng) }
        }
        Value::Array(items) if !items.is_empty() && rng.u8(..30) > 0 => {
            let i = rng.usize(..items.len());
            if rng.u8(..12) == 0 { items.push(items[i].clone()) } else { distort(&mut items[i], rng) }
        }
        Value::String(text) if rng.u8(..8) > 0 => *text = odd_text(rng),
        Value::Number(_) if rng.u8(..8) > 0 => *value = odd_number(rng),
        Value::Bool(flag) if rng.u8(..8) > 0 => *flag ^= true,
        _ => {
            let (text, number) = (json!(odd_text(rng)), odd_number(rng));
            *value = pick(rng, [Value::Null, json!({}), json!([]), json!(1e308), json!(u64::MAX), text, number]);
        }
    }
}

/// Cuts the text short, flips a bit, or nests it deeper than a stack could follow.
fn damage(bytes: &mut Vec<u8>, rng: &mut Rng) {
    let Some(at) = rng.choice(0..bytes.len()) else { return };
    match rng.u8(..20) {
        0..5 => bytes.truncate(at),
        5..19 => bytes[at] ^= 1 << rng.u8(..8),
        _ => {
            let at = bytes[..at].iter().rposition(|byte| *byte == b'{').map_or(0, |brace| brace + 1);
            let nest = format!("\"deep\":{}{},", "[".repeat(20_000), "]".repeat(pick(rng, [0, 20_000])));
            bytes.splice(at..at, nest.into_bytes());
        }
    }
}

fn mangle(mut value: Value, rng: &mut Rng) -> Vec<u8> {
    (0..rng.u8(..4)).for_each(|_| distort(&mut value, rng));
    let mut bytes = value.to_string().into_bytes();
    if rng.u8(..5) == 0 {
        damage(&mut bytes, rng);
    }
    bytes
}

fn mangle_text(text: &str, rng: &mut Rng) -> String {
    let mut bytes = if rng.bool() { odd_text(rng) } else { text.into() }.into_bytes();
    (0..rng.u8(..3)).for_each(|_| damage(&mut bytes, rng));
    String::from_utf8_lossy(&bytes).into()
}

fn record(rng: &mut Rng) -> String {
    let mut record: Value = serde_json::from_str(pick(rng, [RECORD_V1, RECORD_V2, RECORD_V2])).unwrap();
    let added: serde_json::Map<_, _> = serde_json::from_str(ADDED_RECORD_FIELDS).unwrap();
    record.as_object_mut().unwrap().extend(added.into_iter().filter(|_| rng.bool()));
    let optional = ["delete", "evict", "scaleDown", "deleteSince", "owner", "asked", "denied", "gateClosed", "until"];
    record.as_object_mut().unwrap().retain(|key, _| !optional.contains(&&**key) || rng.bool());
    if let Some(Value::Object(replacement)) = record.get_mut("replacement") {
        replacement.retain(|key, _| key == "name" || rng.u8(..3) == 0);
    }
    String::from_utf8_lossy(&mangle(record, rng)).into()
}

fn phase(rng: &mut Rng) -> &'static str {
    rng.choice([Phase::VARIANTS, &["AwaitingTurn"]].concat()).unwrap()
}

/// A Deployment's pod somewhere on its way out, with odd values where its users can put them.
fn pod(rng: &mut Rng) -> Value {
    let (phase, drain_by) = (phase(rng), pick(rng, ["auto", "gate", "sleep"]));
    let work = pick(rng, [None, None, Some("connections"), Some("http://localhost:9090/metrics#jobs,connections")]);
    let mut or_odd = |usual: &str| if rng.u8(..6) == 0 { odd_text(rng) } else { usual.into() };
    let mut annotations = json!({
        keys::DELETE_TIMESTAMP: or_odd("1799999995000000000"), keys::SLEEP_ADDED: or_odd("5"),
        keys::DRAIN_DELAY: or_odd("20s"), keys::DEADLINE: or_odd("1m30s"), keys::REPLACE_FIRST: or_odd("true"),
        "gracedelete.kusionstack.io/delete-timestamp": or_odd("1799999900000000000"),
        keys::DRAIN_BY: or_odd(drain_by), keys::DELETION_COST: or_odd("1000000"), keys::OWN_DELETION_COST: or_odd(""),
    });
    if let Some(work) = work {
        annotations[keys::WAIT_FOR] = or_odd(work).into();
    }
    let shutdown_record =
        r#"{"offset":2,"serving":["app"],"addedSeconds":2,"graceSeconds":30,"sleeps":{"app":{"seconds":5}}}"#;
    let optional_annotations = [
        (keys::DETACHED, or_odd("5d1c")),
        (keys::HIDDEN, or_odd("true")),
        (keys::DO_NOT_DISRUPT, or_odd("90s")),
        (keys::ADD_STARTUP_PROBE, or_odd("true")),
        (keys::NOTIFY, or_odd("http://localhost:8080/quiet")),
        (keys::SHUTDOWN_RECORD, String::from_utf8_lossy(&mangle(shutdown_record.parse().unwrap(), rng)).into()),
    ];
    for (key, value) in optional_annotations.into_iter().filter(|_| rng.u8(..3) == 0) {
        annotations[key] = value.into();
    }
    annotations.as_object_mut().unwrap().retain(|key, _| !key.ends_with("deletion-cost") || rng.bool());
    let mut or_odd = |usual: &str| if rng.u8(..6) == 0 { odd_text(rng) } else { usual.into() };
    let mut conditions = ["Ready", keys::SERVING, keys::DELETE_REQUESTED]
        .map(|kind| json!({"type": kind, "status": "True", "lastTransitionTime": or_odd("2027-01-15T07:59:40Z")}));
    conditions[..2].iter_mut().for_each(|condition| condition["status"] = pick(rng, ["True", "False"]).into());
    (conditions[2]["reason"], conditions[2]["message"]) = (phase.into(), record(rng).into());
    let holds = ["hold.gracedelete.io/backup", "prot.podopslifecycle.kusionstack.io/lb"];
    let gates = ["pod.kusionstack.io/service-ready", keys::SERVING].map(|gate| json!({"conditionType": gate}));
    let mut numbers = [5, 30].map(Value::from);
    numbers.iter_mut().for_each(|number| *number = if rng.u8(..4) == 0 { odd_number(rng) } else { number.take() });
    let containers = [
        json!({"name": "app", "lifecycle": {"preStop": {"sleep": {"seconds": numbers[0]}}}}),
        json!({"name": "proxy", "ports": [{"containerPort": 8080, "hostPort": 0}], "livenessProbe": {"httpGet": {"port": 8080}}}),
        json!({"name": "logs", "lifecycle": {"postStart": {"exec": {"command": ["true"]}}}}),
        json!({
            "name": "nginx", "image": "nginx:1", "resources": {"requests": {"cpu": "50m"}, "limits": {"memory": "32Mi"}},
            "lifecycle": {"preStop": {"exec": {"command": ["sh", "-c", "sleep 3; nginx -s quit"]}}},
        }),
    ];
    let first = rng.usize(..2);
    let kind = pick(rng, ["ReplicaSet", "ReplicaSet", "Deployment", "StatefulSet"]);
    let name = if kind == "ReplicaSet" { "web-7c9" } else { "web" };
    json!({
        "metadata": {
            "namespace": "shop", "name": "web-7c9-2", "generateName": "web-7c9-", "uid": "5d1c", "resourceVersion": "41",
            "labels": {
                keys::PROTECTED: pick(rng, ["true", "true", "true", "no"]), keys::TO_DELETE: "true",
                keys::TEMPLATE_HASH: "7c9", "kusionstack.io/control": "true",
            },
            "annotations": annotations,
            "finalizers": holds[..rng.usize(..=2)],
            "ownerReferences": [{"apiVersion": "apps/v1", "kind": kind, "name": name, "uid": kind, "controller": true}],
        },
        "spec": {
            "nodeName": "node-1", "terminationGracePeriodSeconds": numbers[1],
            "readinessGates": gates[..rng.usize(..=2)], "containers": containers[first..rng.usize(first + 1..=4)],
            "volumes": [{"name": "tmp", "emptyDir": {}}],
        },
        "status": {"phase": "Running", "conditions": conditions[..rng.usize(2..=3)]},
    })
}

fn user(rng: &mut Rng) -> String {
    let system = |name| format!("system:serviceaccount:kube-system:{name}-controller");
    let odd = odd_text(rng);
    pick(rng, ["ann".into(), system("replicaset"), system("statefulset"), "system:kube-controller-manager".into(), odd])
}

fn policy(rng: &mut Rng) -> Settings {
    let mut length = |usual| {
        let usual = TimeDelta::seconds(usual);
        pick(rng, [usual, usual, usual, TimeDelta::zero(), TimeDelta::nanoseconds(1), duration::LONGEST])
    };
    Settings {
        interval: length(10),
        drain_delay: length(15),
        deadline: length(75),
        max_deadline: length(3600),
        drain_by: pick(rng, [DrainBy::Auto, DrainBy::Sleep]),
        replace_first: pick(rng, [ReplaceFirst::Auto, ReplaceFirst::Always, ReplaceFirst::Never]),
        add_startup_probe: rng.bool(),
        shell_images: ShellImages::parse(shell_images::DEFAULT_PATTERNS),
        pass_through_users: Vec::new(),
        own_user: "gracedelete".into(),
        sidecar: (rng.u8(..8) > 0).then(Default::default),
        sidecar_port: 10265,
    }
}

/// The cluster around the pod. Any object may be missing from it, and any count may be extreme.
fn view(pod: &Pod, rng: &mut Rng) -> ClusterSnapshot {
    let mut view = ClusterSnapshot { scope: Some(Default::default()), ..ClusterSnapshot::default() };
    let [spot, scaling_down, draining, consolidating] = [(); 4].map(|()| rng.bool());
    view.nodes.insert("node-1".into(), Node { spot, scaling_down, draining, consolidating, ..Node::default() });
    let (namespace, replicas) = (&pod.spec.namespace, pick(rng, [0, 1, 1, 2, 3, i32::MAX.unsigned_abs()]));
    let within = view.namespace_mut(namespace);
    within.labels = Some([(keys::ENABLED, "true")].into_iter().collect());
    let owner = |kind, name: &str| Owner { kind, name: name.into(), uid: <&str>::from(kind).into() };
    let min_ready = TimeDelta::seconds(pick(rng, [0, 15, i32::MAX.into()]));
    let max_surge = pick(rng, [Amount::Pods(1), Amount::Percent(25), Amount::Percent(u32::MAX)]);
    let update =
        RollingUpdate { max_surge, max_unavailable: rng.u32(..2), min_ready, progress_deadline: min_ready * 2 };
    let update_revision = rng.bool().then(|| "2".into());
    let stateful = StatefulSet { ordinals: 0..replicas, parallel: rng.bool(), updates_from: Some(0), update_revision };
    let workloads = [
        (owner(OwnerKind::Deployment, "web"), None, Strategy::RollingUpdate(update.into())),
        (owner(OwnerKind::ReplicaSet, "web-7c9"), Some(owner(OwnerKind::Deployment, "web")), Strategy::InPlace),
        (owner(OwnerKind::StatefulSet, "web"), None, Strategy::StatefulSet(stateful.into())),
    ];
    for (id, controller, strategy) in workloads.into_iter().filter(|_| rng.u8(..8) > 0) {
        let (namespace, template) = (namespace.clone(), Default::default());
        let workload = Workload {
            namespace,
            id,
            controller,
            deleting: false,
            replicas,
            template,
            strategy,
            paused: false,
            revision: 1,
            replica_failure: None,
        };
        within.workloads.insert(workload.id.uid.clone(), workload);
    }
    let service = Service { selector: Some(Default::default()), ..Service::default() };
    within.services.extend((rng.u8(..4) > 0).then(|| ("web".into(), service)));
    let amount = pick(rng, [Amount::Pods(1), Amount::Percent(50), Amount::Percent(u32::MAX)]);
    let budget = Budget {
        namespace: namespace.clone(),
        name: "web".into(),
        version: 1,
        selector: Some(Default::default()),
        limit: pick(rng, [Limit::MinAvailable(amount), Limit::MaxUnavailable(amount)]),
        always_allows_unready: rng.bool(),
        stale: false,
        allowed: rng.i32(0..2),
        healthy: rng.i32(0..3),
        desired: 1,
        admitted_evictions: 0,
    };
    within.budgets.extend(rng.bool().then(|| ("web".into(), budget)));
    for i in 0..rng.u8(..3) {
        let ready = Some(Condition { is_true: rng.u8(..4) > 0, since: pod.ready.and_then(|ready| ready.since) });
        within.put_pod(Pod { name: format!("web-7c9-{i}").into(), ready, record: Record::None, ..pod.clone() });
    }
    view
}

fn build_mutation(pod: &Pod, snapshot: &ClusterSnapshot, settings: &Settings) -> Mutation {
    mutate_pod(pod, snapshot.namespace(pod.namespace()), settings, || "c0ffee".into())
}

fn check_answer(answer: &Answer, uid: &str) {
    // The API server drops a warning with a control character, and may cut one of over 256.
    for warning in &answer.warnings {
        assert!(!warning.contains(char::is_control) && warning.len() <= 256, "{warning:?}");
    }
    let response = serde_json::from_slice::<Value>(&answer.encode(uid)).unwrap()["response"].take();
    assert_eq!((&response["uid"], &response["allowed"]), (&json!(uid), &json!(answer.refusal.is_none())));
    let patch = response["patch"].as_str().map(|text| BASE64_STANDARD.decode(text).unwrap());
    let operations = patch.map_or(json!([]), |patch| serde_json::from_slice(&patch).unwrap());
    assert_eq!(operations, json!(answer.patch));
}

/// A record that read back as anything else would be written again and again.
fn check_round_trip(pod: &Pod, write: &PodWrite) {
    let mut stored = write.to_json(pod, now());
    if let PodWrite::Status(PodPatch { record: Some(Some(record)), .. }) = write {
        stored["metadata"] = json!({"uid": pod.uid});
        let decoded: Pod = serde_json::from_value(stored).unwrap();
        // A condition's time has whole seconds.
        let record = DeletionRecord { since: record.since.trunc_subsecs(0), ..record.clone() };
        assert_eq!(decoded.record, Record::Request(Box::new(record)));
    }
}

fn check_verdicts(
    pod: &Pod,
    attributes: &AdmissionAttributes,
    uid: &str,
    snapshot: &ClusterSnapshot,
    settings: &Settings,
) {
    let standalone = admission::admit_deletion(pod, attributes, snapshot.namespace(pod.namespace()), now(), settings);
    for verdict in [standalone, kusionstack::decide(pod, attributes, now(), settings)] {
        if let SideEffect::WriteTimestamp(writes) | SideEffect::WriteRecord(writes) = &verdict.side_effect {
            writes.fallback.iter().chain([&writes.first]).for_each(|write| check_round_trip(pod, write));
        }
        let refusal = verdict.refusal.map(|refusal| (refusal.code, refusal.message));
        if let Some((Code::TooManyRequests { retry_after: Some(seconds) }, _)) = refusal {
            assert!((1..=10).contains(&seconds), "Retry-After is {seconds}");
        }
        let warnings = [verdict.warnings, verdict.cutoff_warnings].concat();
        check_answer(&Answer { refusal, patch: Vec::new(), warnings }, uid);
    }
}

/// Applies each action, because the first ones mostly repair marks and would hide those that follow.
fn check_actions(pod: &Pod, snapshot: &ClusterSnapshot, settings: &Settings, rng: &mut Rng) {
    let (mut pod, mut results) = (pod.clone(), ApiResults::default());
    for _ in 0..12 {
        let record = pod.request(now());
        if let Some(request) = record {
            assert!(Waiting { pod: &pod, request, now: now() }.to_string().starts_with(&*pod.name));
        }
        match reconcile_pod(&pod, snapshot, &results, now(), settings) {
            Action::None { requeue_at } => return assert!(requeue_at.is_none_or(|time| time > now())),
            Action::Delete => {
                assert!(results.owner.is_some(), "the pod is deleted before its owner was read");
                return assert!(pod.is_detached() || record.is_some_and(|record| record.by_owner));
            }
            Action::Evict => {
                return assert!(pod.is_detached() && record.is_some_and(|record| record.client == Some(Client::Evict)));
            }
            Action::Annotate(target, _) if target.name != pod.name => return,
            Action::Annotate(_, annotations) => {
                patch::apply_write(&PodWrite::Status(PodPatch::from_annotations(annotations)), &mut pod, now());
            }
            Action::Write(write) => {
                check_round_trip(&pod, &write);
                patch::apply_write(&write, &mut pod, now());
            }
            Action::DryRun { .. } => {
                let (deferred, denied) = (DryRunResult::Deferred(odd_text(rng)), DryRunResult::Denied(String::new()));
                let choices =
                    [DryRunResult::Accepted, DryRunResult::Accepted, DryRunResult::OverBudget, deferred, denied];
                results.dry_run = Some((now(), pick(rng, choices)));
            }
            Action::SetSurplusSince(since) => results.surplus_since = since.map(|since| since - TimeDelta::hours(1)),
            Action::ReadOwner => {
                results.owner = Some((now(), snapshot.namespace(pod.namespace()).find_owner(&pod).cloned()));
            }
        }
    }
}

#[test]
fn any_review_gets_a_well_formed_answer_or_a_short_error() {
    fuzz(|rng| {
        let options = json!({"gracePeriodSeconds": 20, "preconditions": {"uid": "5d1c"}, "dryRun": []});
        let (stage, operation, kind, object, old) = match rng.u8(..4) {
            0 => (Stage::Mutate, "CREATE", "Pod", pod(rng), Value::Null),
            1 => (Stage::Validate, "CREATE", "Eviction", json!({"deleteOptions": options}), Value::Null),
            _ => (Stage::Validate, "DELETE", "Pod", Value::Null, pod(rng)),
        };
        let request = json!({
            "uid": "0f3e", "kind": {"group": "", "version": "v1", "kind": kind}, "operation": operation,
            "namespace": "shop", "name": "web-7c9-2", "userInfo": {"username": user(rng), "groups": ["dev"]},
            "dryRun": false, "options": options, "object": object, "oldObject": old,
        });
        let envelope = json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "request": request});
        let (parsed, policy) = (review::parse(stage, &mangle(envelope, rng)), policy(rng));
        match &parsed {
            Err(error) => assert!(error.to_string().len() <= 256, "{error}"),
            Ok((uid, Review::Create { pod })) => {
                let mutation = build_mutation(pod, &view(pod, rng), &policy);
                check_answer(&Answer { refusal: None, patch: mutation.operations, warnings: mutation.warnings }, uid);
            }
            Ok((uid, Review::Removal(removal))) => {
                let subject = removal.subject();
                let pod =
                    subject.pod.cloned().unwrap_or_else(|| serde_json::from_value::<Pod>(pod(rng)).unwrap().into());
                check_verdicts(&pod, &subject.ask, uid, &view(&pod, rng), &policy);
            }
            Ok((_, Review::Probe)) => {}
        }
        parsed.is_ok()
    });
}

#[test]
fn any_readable_pod_gets_a_verdict_and_actions_whose_records_read_back() {
    fuzz(|rng| {
        let Ok(pod) = serde_json::from_slice::<Pod>(&mangle(pod(rng), rng)) else { return false };
        let (user, policy) = (user(rng), policy(rng));
        let verb = pick(rng, [Verb::Delete, Verb::DeleteCollection, Verb::Evict]);
        let grace_seconds = odd_number(rng).as_i64().filter(|_| rng.bool());
        let (ask, view) =
            (AdmissionAttributes { user: &user, verb, dry_run: false, grace_seconds, uid: None }, view(&pod, rng));
        check_verdicts(&pod, &ask, "0f3e", &view, &policy);
        check_actions(&pod, &view, &policy, rng);
        true
    });
}

#[test]
fn the_mutation_of_any_pod_applies_and_then_has_nothing_to_add() {
    let (applied, sidecars) = (Cell::new(0), Cell::new(0));
    fuzz(|rng| {
        let Ok(mut object) = serde_json::from_slice::<Value>(&mangle(pod(rng), rng)) else { return false };
        let Ok(pod) = serde_json::from_value::<Pod>(object.clone()) else { return false };
        let (view, policy) = (view(&pod, rng), policy(rng));
        let mutation = build_mutation(&pod, &view, &policy);
        // The API server writes each struct as an object, where serde would also take an array or nothing.
        let containers = object["spec"]["containers"].as_array().into_iter().flatten();
        let fields = containers.clone().flat_map(|container| [&container["lifecycle"], &container["livenessProbe"]]);
        let structs = containers.chain(fields.filter(|field| !field.is_null()));
        if !structs.chain([&object["metadata"], &object["spec"]]).all(Value::is_object) {
            return false;
        }
        let patch = json_patch::Patch(mutation.operations.clone());
        json_patch::patch(&mut object, &patch).unwrap_or_else(|error| panic!("{error}: {patch} on {object}"));
        let mutated: Pod = serde_json::from_value(object).unwrap();
        let second_patch = json_patch::Patch(build_mutation(&mutated, &view, &policy).operations);
        assert!(second_patch.is_empty(), "{second_patch} follows {patch} on {pod:?}");
        assert_eq!(mutated.is_protected(), mutation.protection.is_some());
        assert!(!mutated.has_gate(), "a copied readiness gate remains");
        sidecars.set(sidecars.get() + u32::from(mutated.spec.sidecar_path.is_some()));
        applied.set(applied.get() + 1);
        check_answer(&Answer { refusal: None, patch: mutation.operations, warnings: mutation.warnings }, "0f3e");
        true
    });
    assert!(sidecars.get() >= applied.get() / 100, "too few pods got the sidecar");
}

#[test]
fn any_record_that_reads_asks_for_something_and_survives_being_stored() {
    fuzz(|rng| {
        let since = now().trunc_subsecs(0);
        let Some(request) = record_format::read("5d1c", since, phase(rng), &record(rng)) else { return false };
        assert!(!request.kinds().is_empty());
        let message = record_format::encode(&request, "5d1c");
        assert_eq!(record_format::read("another", since, request.phase.name(), &message), None);
        let pod = Pod { uid: "5d1c".into(), ..Pod::default() };
        check_round_trip(&pod, &PodWrite::Status(PodPatch::from_record(request)));
        true
    });
}

/// What the records of both earlier releases have in common.
fn build_old_record(phase: Phase) -> DeletionRecord {
    DeletionRecord {
        phase,
        by_owner: true,
        deadline: time("2027-01-15T08:00:55.125Z"),
        timeout: None,
        ..DeletionRecord::new("ann", TimeDelta::zero(), time("2027-01-15T07:59:40Z"))
    }
}

#[test]
fn record_of_release_0_1_0_stays_readable() {
    let (since, until) = (time("2027-01-15T07:59:45.250Z"), Some(time("2027-01-15T08:00:55.125Z")));
    let phases = [
        Phase::Requested,
        Phase::AwaitingReplacement { since, until, replacement: None },
        Phase::AwaitingBudget { since, why: "budget web allows no disruption now".into() },
        Phase::Draining { since },
    ];
    for record in phases.map(build_old_record) {
        let expected = DeletionRecord { client: Some(Client::Delete { since: record.since }), ..record };
        for message in [RECORD_V1, &RECORD_V1.replace(r#""v":1"#, r#""v":1,"addedLater":[]"#)] {
            let decoded = record_format::read("5d1c", expected.since, expected.phase.name(), message);
            assert_eq!(decoded.as_ref(), Some(&expected));
        }
    }
}

#[test]
fn record_of_release_0_2_0_stays_readable_in_each_phase() {
    let (since, until) = (time("2027-01-15T07:59:45.250Z"), Some(time("2027-01-15T08:01:30Z")));
    let startup = Startup::Unschedulable("0/3 nodes are available".into());
    let replacement = Some(Replacement { name: "web-7c9-k4".into(), startup });
    for (reason, phase) in [
        ("Requested", Phase::Requested),
        ("AwaitingTurn", Phase::Requested),
        ("AwaitingReplacement", Phase::AwaitingReplacement { since, until, replacement }),
        ("AwaitingBudget", Phase::AwaitingBudget { since, why: "budget web allows no disruption now".into() }),
        ("Draining", Phase::Draining { since }),
        ("Released", Phase::Released { since }),
    ] {
        let expected = DeletionRecord {
            last_requested: Some(time("2027-01-15T07:59:55Z")),
            client: Some(Client::Delete { since: time("2027-01-15T07:59:41.500Z") }),
            skip_cause: Some(SkipCause::DetachDenied),
            ..build_old_record(phase)
        };
        assert_eq!(record_format::read("5d1c", expected.since, reason, RECORD_V2), Some(expected));
    }
}

#[test]
fn any_watched_object_decodes_or_fails_without_a_panic() {
    let metadata = json!({
        "namespace": "shop", "name": "web", "uid": "d1", "resourceVersion": "7", "generation": 2,
        "labels": {"app": "web"}, "annotations": {"deployment.kubernetes.io/revision": "3", keys::DEADLINE: "1m"},
    });
    let (selector, template) =
        (json!({"matchLabels": {"app": "web"}}), json!({"metadata": {"labels": {"app": "web"}}}));
    let strategy = json!({"type": "RollingUpdate", "rollingUpdate": {"maxSurge": "25%", "maxUnavailable": 1}});
    let update_strategy = json!({"type": "RollingUpdate", "rollingUpdate": {"partition": 1}});
    let specs = [
        (
            Kind::Workload(OwnerKind::Deployment),
            json!({"replicas": 3, "strategy": strategy, "minReadySeconds": 5, "template": template}),
        ),
        (
            Kind::Workload(OwnerKind::StatefulSet),
            json!({"replicas": 3, "ordinals": {"start": 1}, "updateStrategy": update_strategy}),
        ),
        (Kind::Budget, json!({"selector": selector, "maxUnavailable": "25%"})),
        (
            Kind::Service,
            json!({"selector": {"app": "web"}, "ports": [{"name": "http", "port": 80, "targetPort": 8080}]}),
        ),
        (Kind::LimitRange, json!({"limits": [{"type": "Container", "min": {"cpu": "10m"}, "max": {"memory": "1Gi"}}]})),
        (
            Kind::Node,
            json!({"unschedulable": true, "taints": [{"key": "karpenter.sh/disrupted", "effect": "NoSchedule"}]}),
        ),
        (Kind::Namespace, json!({})),
    ];
    fuzz(|rng| {
        let (kind, spec) = rng.choice(&specs).unwrap();
        kind.read(&*String::from_utf8_lossy(&mangle(json!({"metadata": metadata, "spec": spec}), rng))).is_ok()
    });
}

#[test]
fn any_wait_for_value_round_trips_or_has_a_short_plain_error() {
    fuzz(|rng| {
        let text = mangle_text("connections, http://localhost:9090/metrics#jobs\nHTTP://127.0.0.1/idle?a=b", rng);
        if let Ok(urls) = wait_for::parse_notify(&mangle_text("http://localhost:8080/quiet", rng)) {
            assert_eq!(wait_for::parse_notify(&wait_for::join(&urls)), Ok(urls));
        }
        let parsed = wait_for::parse(&text).map_err(|error| error.to_string());
        match &parsed {
            Ok(work) => assert_eq!(wait_for::parse(&wait_for::join(work)).as_ref(), Ok(work)),
            Err(message) => assert!(message.len() <= 256 && !message.contains(char::is_control), "{message:?}"),
        }
        parsed.is_ok()
    });
}

#[test]
fn wrapping_any_hook_is_reversible_and_adds_the_offset_to_its_sleep() {
    fuzz(|rng| {
        let script = mangle_text("# drain\nsleep 1m 2.5s && nginx -s quit", rng);
        let command = vec!["/bin/sh".to_owned(), "-ec".to_owned(), script];
        let (offset, wrapped) = (15, PreStop::wrap_command(&["sh".into()], 15, &command));
        let hook = PreStop::Exec { command };
        let seconds = hook.get_leading_sleep().map(|sleep| sleep.seconds);
        assert!(seconds.is_none_or(|seconds| seconds >= 0), "{hook:?}");
        let expected_seconds = seconds.unwrap_or(0).saturating_add(offset);
        assert_eq!(wrapped.get_leading_sleep().map(|sleep| sleep.seconds), Some(expected_seconds), "{hook:?}");
        assert_eq!(wrapped.unwrap_command(), Some((offset, hook)));
        seconds.is_some()
    });
}

#[test]
fn any_quantity_that_an_f64_holds_exactly_round_trips() {
    fuzz(|rng| {
        let text = format!("{}{}", rng.u16(..), pick(rng, ["", "m", ".5", "k", "Ki", "Mi", ".25Gi", "e2"]));
        let Ok(quantity) = mangle_text(&text, rng).parse::<Quantity>() else { return false };
        let decoded = quantity.to_string().parse::<Quantity>().unwrap();
        assert!(decoded == quantity || quantity.0 >= 1 << 48, "{quantity:?} reads back as {decoded:?}");
        true
    });
}

#[test]
fn any_wait_report_that_parses_round_trips() {
    fuzz(|rng| {
        let report = WaitReport::parse(&mangle_text("DeadlineExceeded after 75s: 3 connections open on :8080", rng));
        report.inspect(|report| assert_eq!(WaitReport::parse(&report.to_string()).as_ref(), Some(report))).is_some()
    });
}

#[test]
fn any_stored_history_that_decodes_round_trips() {
    let entry = json!({
        "id": "5d1c", "time": "2027-01-15T07:59:40Z", "namespace": "shop", "workload": "deployment/web", "pod": "web-0",
        "request": ["eviction"], "by": "ann", "secondsWaited": 75, "outcome": "DeadlineExceeded", "cause": "Deadline",
    });
    let stored = json!({"version": 1, "writtenAt": "2027-01-15T07:59:41Z", "entries": [entry]});
    fuzz(|rng| {
        let Ok(history) = History::decode(&String::from_utf8_lossy(&mangle(stored.clone(), rng))) else { return false };
        assert_eq!(History::decode(&history.encode()).unwrap(), history);
        true
    });
}

#[test]
fn any_duration_is_within_the_limit_or_has_a_short_plain_error() {
    fuzz(|rng| {
        let (hours, minutes, millis) = (rng.i64(0..719), rng.i64(0..60), rng.i64(0..60_000));
        let text = format!("{hours}h{minutes}m{millis}ms");
        assert_eq!(duration::parse(&text), Ok(TimeDelta::milliseconds((hours * 60 + minutes) * 60_000 + millis)));
        let parsed = duration::parse(&mangle_text(&text, rng)).map_err(|error| error.to_string());
        match &parsed {
            Ok(length) => assert!((TimeDelta::zero()..=duration::LONGEST).contains(length), "{length}"),
            Err(why) => assert!(why.len() <= 200 && !why.contains(char::is_control), "{why:?}"),
        }
        parsed.is_ok()
    });
}

#[test]
fn no_timestamp_stays_fresh_for_over_a_minute_beyond_the_interval() {
    fuzz(|rng| {
        let interval = policy(rng).interval;
        let text = mangle_text(&throttle::format_timestamp(now() + TimeDelta::seconds(rng.i64(-30..90))), rng);
        let written = throttle::parse_timestamp(Some(&text), now());
        let latest = now() + interval + TimeDelta::minutes(1);
        assert_eq!(TimestampState::new(written, latest, interval), TimestampState::Due, "{text:?}");
        TimestampState::new(written, now(), interval) == TimestampState::Fresh
    });
}
