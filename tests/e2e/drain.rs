//! `kubectl drain` under a disruption budget.

use std::{thread, time::Duration};

use serde_json::{Value, json};

use crate::{
    harness::{
        api::{Api, items},
        kubelet::{is_ready, is_terminating},
        meanwhile,
    },
    workload::{POLL_INTERVAL, Workload, assert_no_drops, get_name, is_starting, wait_until},
};

const REPLICA_COUNT: usize = 6;
const MAX_SURGE: usize = 3;
/// Two of `kubectl drain`'s retries, each of which could start further replacements.
const RETRY_WINDOW: Duration = Duration::from_secs(11);
/// The workload runs only on nodes with this label, whose value is its namespace.
const NODE_LABEL: &str = "e2e.gracedelete.io/drain";

/// A schedulable node that the test may label and cordon. Both are undone on drop.
struct Node<'a> {
    api: &'a Api,
    name: String,
}

impl<'a> Node<'a> {
    fn select_two(api: &'a Api) -> [Self; 2] {
        let nodes = api.get("/api/v1/nodes").ok();
        let mut untainted = items(&nodes["items"]).iter().filter(|node| items(&node["spec"]["taints"]).is_empty());
        [(); 2].map(|()| {
            let node = untainted.next().expect("the cluster needs two nodes with no taint and no cordon");
            Self { api, name: get_name(node).into() }
        })
    }

    fn get_path(&self) -> String {
        format!("/api/v1/nodes/{}", self.name)
    }

    fn admit(&self, workload: &Workload) {
        self.api.patch(&self.get_path(), json!({"metadata": {"labels": {NODE_LABEL: workload.namespace}}}));
    }
}

impl Drop for Node<'_> {
    fn drop(&mut self) {
        let patch = json!({"metadata": {"labels": {NODE_LABEL: null}}, "spec": {"unschedulable": null}});
        self.api.try_patch(&self.get_path(), patch);
    }
}

fn count_pods(pods: &[Value], predicate: impl Fn(&Value) -> bool) -> usize {
    pods.iter().filter(|pod| predicate(pod)).count()
}

#[test]
fn drain_starts_replacements_in_parallel_within_max_surge_and_budget() {
    let workload = Workload::create_namespace(true);
    let [source_node, target_node] = Node::select_two(&workload.cluster.api);
    source_node.admit(&workload);
    let spec_changes = json!({
        "strategy": {"rollingUpdate": {"maxSurge": MAX_SURGE}},
        "template": {"spec": {"nodeSelector": {NODE_LABEL: workload.namespace}}},
    });
    workload.deploy(REPLICA_COUNT, spec_changes);
    workload.add_budget(json!({"maxUnavailable": 1}));
    target_node.admit(&workload);
    let old_pods = workload.list_pods();

    let drain_node = || {
        let selector = format!("--pod-selector=app={}", workload.namespace);
        workload.run_kubectl(&["drain", &source_node.name, &selector, "--timeout=6m"]);
    };
    let replace_pods = || {
        // Plain Kubernetes starts one pod, and no other until that one is Ready.
        wait_until(&format!("{MAX_SURGE} replacements are starting at the same time"), || {
            count_pods(&workload.list_pods(), is_starting) >= MAX_SURGE
        });
        thread::sleep(RETRY_WINDOW);
        workload.start_pods_until_replaced(REPLICA_COUNT, &old_pods);
    };
    let sample_pod_counts = || {
        thread::sleep(POLL_INTERVAL);
        let pods = workload.list_pods();
        (count_pods(&pods, is_ready), count_pods(&pods, |pod| !is_terminating(pod)))
    };
    let (samples, report) = meanwhile(sample_pod_counts, || {
        workload.run_under_load(|| {
            thread::scope(|scope| {
                scope.spawn(drain_node);
                replace_pods();
            });
        })
    });

    assert_no_drops(&report);
    for (ready_count, active_count) in samples {
        assert!(ready_count >= REPLICA_COUNT - 1, "only {ready_count} of {REPLICA_COUNT} replicas were Ready");
        assert!(active_count <= REPLICA_COUNT + MAX_SURGE, "{active_count} pods ran, with a maxSurge of {MAX_SURGE}");
    }
}
