//! A sole replica serves until its replacement is Ready.

use std::time::Duration;

use serde_json::json;

use crate::{
    harness::kubelet::{is_ready, pod_path},
    workload::{Workload, assert_no_drops, assert_stays_true, is_starting, wait_until},
};

fn evict_sole_replica(workload: &Workload) {
    let old_pods = workload.list_pods();
    let evict = || workload.cluster.api.evict(&pod_path(&old_pods[0])).code;
    assert_no_drops(&workload.run_under_load(|| {
        wait_until("a replacement is running", || {
            assert_eq!(evict(), 429);
            workload.list_pods().iter().any(is_starting)
        });
        assert_stays_true(Duration::from_secs(5), "the eviction is refused while the replacement is not Ready", || {
            evict() == 429 && is_ready(&workload.reload_pod(&old_pods[0]))
        });
        wait_until("the eviction is accepted", || {
            workload.start_pods();
            // gracedelete may delete the pod first, once the ReplicaSet has its replacement.
            [201, 404].contains(&evict())
        });
        workload.start_pods_until_replaced(1, &old_pods);
    }));
}

#[test]
fn eviction_of_sole_replica_drops_no_request() {
    evict_sole_replica(&Workload::start(1, json!({})));
}

#[test]
fn sole_replica_can_be_evicted_under_budget_that_allows_no_disruption() {
    let workload = Workload::start(1, json!({}));
    workload.add_budget(json!({"minAvailable": 1}));
    evict_sole_replica(&workload);
}
