//! What `plan -f` forecasts, and its patches.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use crate::{
    plan_objects, run_plan,
    workloads::{PATCHED_NAMES, WAIT_FOR, Workload, build_all_objects, find_entry, list_cases, list_entries, list_ids},
};

const HOLD: &str = "hold.gracedelete.io/job";

#[track_caller]
fn plan_workload(workload: &Workload, other_objects: &[Value], args: &[&str]) -> Value {
    find_entry(&plan_objects(&[&workload.build_objects(), other_objects].concat(), args), workload.name).clone()
}

/// Applies the patch of each risk, and returns the names of the workloads that had one.
fn apply_patches(objects: &mut [Value]) -> Vec<String> {
    let mut patched_names = Vec::new();
    for entry in list_entries(&plan_objects(objects, &[])) {
        for patch in entry["risks"].as_array().unwrap().iter().map(|risk| &risk["patch"]).filter(|it| !it.is_null()) {
            let is_target = |it: &&mut Value| it["kind"] == patch["kind"] && it["metadata"]["name"] == patch["name"];
            let object = objects.iter_mut().find(is_target).unwrap();
            if patch["type"] == "merge" {
                json_patch::merge(object, &patch["body"]);
            } else {
                let operations: json_patch::Patch = serde_json::from_value(patch["body"].clone()).unwrap();
                json_patch::patch(object, &operations).unwrap();
            }
            patched_names.push(entry["name"].as_str().unwrap().to_owned());
        }
    }
    patched_names
}

#[test]
fn each_workload_gets_its_shutdown_and_exactly_its_risks() {
    let plan = plan_objects(&build_all_objects(), &[]);
    assert_eq!(list_entries(&plan).len(), list_cases().len());
    for (workload, shutdown, risks) in list_cases() {
        let entry = find_entry(&plan, workload.name);
        assert_eq!((&entry["kind"], &entry["gets"]["id"]), (&json!(workload.kind), &json!(shutdown)), "{entry:#}");
        assert_eq!(list_ids(&entry["risks"]), risks, "{entry:#}");
    }
}

#[test]
fn patch_removes_its_risk_and_adds_none() {
    let mut objects = build_all_objects();
    assert_eq!(apply_patches(&mut objects), PATCHED_NAMES);
    let plan = plan_objects(&objects, &[]);
    for name in PATCHED_NAMES {
        assert_eq!(find_entry(&plan, name)["risks"], json!([]), "{name}");
    }
}

#[test]
fn rollout_is_planned_and_patched_with_its_own_or_a_referenced_template() {
    let remove_probe = |workload: Workload| workload.with_container(json!({"readinessProbe": null}));
    let mut objects = remove_probe(Workload::new("Rollout", "canary", 1)).build_objects();
    objects.extend(remove_probe(Workload::new("Deployment", "source", 0)).build_objects());
    let spec = json!({"replicas": 1, "workloadRef": {"apiVersion": "apps/v1", "kind": "Deployment", "name": "source"}});
    objects.push(json!({"apiVersion": "argoproj.io/v1alpha1", "kind": "Rollout", "metadata": {"name": "referrer"}, "spec": spec}));
    assert_eq!(apply_patches(&mut objects), ["canary", "referrer", "source"]);
    let plan = plan_objects(&objects, &[]);
    for entry in ["canary", "referrer"].map(|name| find_entry(&plan, name)) {
        assert_eq!((&entry["gets"]["sleepSeconds"], &entry["risks"]), (&json!(15), &json!([])));
        assert_eq!(list_ids(&entry["gains"]), ["replace-first"]);
    }
}

#[test]
fn rollout_cost_counts_the_shutdowns_that_the_controller_waits_for() {
    let stateful_set = || Workload::new("StatefulSet", "web", 4);
    let deployment = || Workload::new("Deployment", "web", 4);
    let daemon_set = || Workload::new("DaemonSet", "web", 0);
    let update_by = |strategy: Value| json!({"updateStrategy": strategy});
    let recreate = deployment().with_spec(json!({"strategy": {"type": "Recreate"}}));
    for (workload, seconds, max_seconds) in [
        (deployment(), 0, 0),
        (deployment().with_annotation(HOLD, ""), 0, 75),
        (recreate.clone(), 0, 0),
        (recreate.with_annotation("gracedelete.io/drain-by", "sleep"), 15, 15),
        (stateful_set(), 60, 60),
        (stateful_set().with_exec_hook(&["sleep", "10"]), 20, 20),
        (stateful_set().with_annotation(WAIT_FOR, "http://localhost/idle"), 60, 300),
        (stateful_set().with_spec(update_by(json!({"rollingUpdate": {"partition": 3}}))), 15, 15),
        (stateful_set().with_spec(update_by(json!({"type": "OnDelete"}))), 0, 0),
        (daemon_set(), 15, 15),
        (daemon_set().with_spec(update_by(json!({"rollingUpdate": {"maxSurge": 1}}))), 0, 0),
    ] {
        let rollout = &plan_workload(&workload, &[], &[])["rollout"];
        assert_eq!(
            [&rollout["seconds"], &rollout["maxSeconds"]],
            [seconds, max_seconds],
            "{:?}",
            workload.build_objects()
        );
    }
    let mut objects =
        daemon_set().with_spec(update_by(json!({"rollingUpdate": {"maxUnavailable": "25%"}}))).build_objects();
    objects[1]["status"] = json!({"desiredNumberScheduled": 10});
    let expected = json!({"seconds": 60, "maxSeconds": 60, "perBatch": false});
    assert_eq!(find_entry(&plan_objects(&objects, &[]), "web")["rollout"], expected);
}

#[test]
fn gains_and_waits_follow_the_replicas_and_the_budget() {
    let deployment = |replicas| Workload::new("Deployment", "web", replicas);
    let keep = |count: u32| json!({"minAvailable": count});
    let cases: [(Workload, &[&str], &[&str]); 6] = [
        (deployment(2), &[], &[]),
        (deployment(1), &["replace-first"], &["replacement"]),
        (deployment(8).with_budget(keep(7)), &["drain-surge"], &[]),
        (deployment(8).with_budget(keep(8)), &["drain-surge"], &["replacement"]),
        (deployment(8).with_budget(json!({"maxUnavailable": 0})), &[], &["budget"]),
        (deployment(2).with_annotation(HOLD, ""), &["hold"], &["hold"]),
    ];
    for (workload, gains, eviction_waits) in cases {
        let entry = plan_workload(&workload, &[], &[]);
        assert_eq!((&*list_ids(&entry["gains"]), &*list_ids(&entry["evictionWaitsFor"])), (gains, eviction_waits));
    }
}

#[test]
fn flags_and_namespace_annotations_replace_the_default_settings() {
    let workload = Workload::new("Deployment", "web", 2).with_exec_hook(&["/flush"]);
    let entry = plan_workload(&workload, &[], &["--shell-images", "shop/*", "--drain-delay", "1m30s"]);
    assert_eq!([&entry["gets"]["sleepSeconds"], &entry["gets"]["gracePeriodSeconds"]], [90, 120]);

    let workload = Workload::new("Deployment", "web", 2).with_container(json!({"readinessProbe": null}));
    let metadata = json!({"name": "default", "annotations": {"gracedelete.io/drain-delay": "7s"}});
    let namespace = json!({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata});
    let entry = plan_workload(&workload, &[namespace], &["--add-startup-probe"]);
    assert_eq!((&entry["gets"]["sleepSeconds"], &entry["risks"]), (&json!(7), &json!([])));
    assert_eq!(list_ids(&entry["gains"]), ["startup-probe"]);
}

#[test]
fn autoscalers_min_replicas_apply_where_the_manifest_has_fewer() {
    let workload = Workload::new("StatefulSet", "web", 1).with_spec(json!({"replicas": null}));
    let spec = json!({"scaleTargetRef": {"kind": "StatefulSet", "name": "web"}, "minReplicas": 3});
    let autoscaler = json!({"apiVersion": "autoscaling/v2", "kind": "HorizontalPodAutoscaler", "metadata": {"name": "web"}, "spec": spec});
    assert_eq!(list_ids(&plan_workload(&workload, &[], &[])["risks"]), ["sole-replica"]);
    let entry = plan_workload(&workload, &[autoscaler], &[]);
    assert_eq!((&entry["replicas"], &entry["risks"]), (&json!(3), &json!([])));
}

#[test]
fn limit_range_defaults_count_against_the_sidecar() {
    let workload = Workload::new("Deployment", "web", 2).with_annotation(WAIT_FOR, "http://localhost/idle");
    let limits = json!([{"type": "Container", "max": {"cpu": 1}}, {"type": "Pod", "max": {"cpu": 1}}]);
    let range =
        json!({"apiVersion": "v1", "kind": "LimitRange", "metadata": {"name": "cap"}, "spec": {"limits": limits}});
    let entry = plan_workload(&workload, &[range], &[]);
    assert_eq!(list_ids(&entry["risks"]), ["no-sidecar"]);
    assert!(entry["risks"][0]["message"].as_str().unwrap().contains("LimitRange cap leaves 0 of cpu"), "{entry:#}");
}

#[test]
fn deadline_is_compared_with_the_node_pools_that_the_pod_can_run_in() {
    let build_pool = |name: &str, grace_period: Value| {
        let spec = json!({"template": {"spec": {"terminationGracePeriod": grace_period}}});
        json!({"apiVersion": "karpenter.sh/v1", "kind": "NodePool", "metadata": {"name": name}, "spec": spec})
    };
    let pools = [build_pool("short", json!("5m")), build_pool("unlimited", Value::Null)];
    let worker = Workload::new("Deployment", "worker", 2).with_annotation("gracedelete.io/deadline", "20m");
    assert_eq!(plan_workload(&worker, &pools, &[])["risks"], json!([]));
    for worker in [worker.clone().with_annotation(HOLD, ""), worker.with_annotation(WAIT_FOR, "http://localhost/idle")]
    {
        assert_eq!(list_ids(&plan_workload(&worker, &pools, &[])["risks"]), ["karpenter-cuts-deadline"]);
        let mut objects = [&worker.build_objects()[..], &pools].concat();
        assert_eq!(apply_patches(&mut objects), ["worker"]);
        assert_eq!(find_entry(&plan_objects(&objects, &[]), "worker")["risks"], json!([]));

        let worker = worker.with_pod_spec(json!({"nodeSelector": {"karpenter.sh/nodepool": "unlimited"}}));
        assert_eq!(plan_workload(&worker, &pools, &[])["risks"], json!([]));
    }
}

#[test]
fn fail_on_risk_exits_with_3_unless_every_risk_is_ignored() {
    for (args, exit_code) in [
        (&[][..], 0),
        (&["--fail-on-risk"], 3),
        (&["--fail-on-risk", "--ignore-risk", "cut-short"], 3),
        (&["--fail-on-risk", "--ignore-risk", "cut-short,No-Readiness-Probe"], 0),
        (&["--ignore-risk", "cut-shrot"], 2),
        (&["--node", "node-7"], 2),
    ] {
        assert_eq!(
            run_plan(&[&["-f", "-"], args].concat(), include_str!("shop.yaml")).exit_code,
            exit_code,
            "{args:?}"
        );
    }
}

#[test]
fn glossary_explains_every_term_of_the_table() {
    let objects = build_all_objects();
    let stdout = run_plan(&["-f", "-"], Value::from(&*objects).to_string()).stdout;
    let glossary = stdout.split("\n\n").nth(2).unwrap();
    let terms: BTreeSet<_> = glossary.lines().map(|line| line.trim().split("   ").next().unwrap()).collect();
    for entry in list_entries(&plan_objects(&objects, &[])) {
        for item in entry["gains"].as_array().unwrap().iter().chain([&entry["gets"]]) {
            let message = item["message"].as_str().unwrap();
            assert!(
                stdout.contains(message) && terms.iter().any(|term| message.starts_with(term)),
                "{message}: {terms:?}"
            );
        }
    }
    assert!(terms.contains("ROLLOUT") && !terms.contains("hold"), "{terms:?}");
}
