//! The shutdown delay, and how it combines with a pod's own preStop hooks.

use serde_json::{Value, json};

use crate::{
    cluster::DRAIN_DELAY_SECONDS,
    load::LoadReport,
    workload::{PORT, Workload, assert_no_drops, build_server, build_web_container, get_container_status},
};

const REPLICA_COUNT: usize = 3;
/// Stops the server at once, as `nginx -s quit` does.
const STOP_SERVER: &str = "kill 1";

fn build_shell_hook(script: &str) -> Value {
    json!({"preStop": {"exec": {"command": ["sh", "-c", script]}}})
}

fn build_spec(containers: &[Value]) -> Value {
    json!({"template": {"spec": {"containers": containers}}})
}

fn restart_under_load(workload: &Workload) -> LoadReport {
    let old_pods = workload.list_pods();
    workload.run_under_load(|| {
        workload.run_kubectl(&["rollout", "restart", "deployment/web"]);
        workload.start_pods_until_replaced(REPLICA_COUNT, &old_pods);
    })
}

/// The control: it shows that the load balancer detects what the other tests rule out.
#[test]
fn rollout_without_opt_in_drops_requests() {
    let workload = Workload::create_namespace(false);
    workload.deploy(REPLICA_COUNT, json!({}));
    let report = restart_under_load(&workload);
    assert!(!report.errors.is_empty(), "none of {} requests was dropped", report.sent_count);
}

#[test]
fn rollout_drops_no_request() {
    assert_no_drops(&restart_under_load(&Workload::start(REPLICA_COUNT, json!({}))));
}

#[test]
fn rollout_drops_no_request_if_own_hook_stops_server() {
    let web = build_web_container(json!({"lifecycle": build_shell_hook(STOP_SERVER)}));
    assert_no_drops(&restart_under_load(&Workload::start(REPLICA_COUNT, build_spec(&[web]))));
}

#[test]
fn containers_stop_after_drain_delay_in_order_of_their_hooks() {
    const AGENT_SLEEP_SECONDS: i64 = 10;
    let web_hook = format!("echo -n hook ran >/dev/termination-log; {STOP_SERVER}");
    let web = build_web_container(json!({"lifecycle": build_shell_hook(&web_hook)}));
    let mut agent = build_server("agent", PORT + 1);
    agent["lifecycle"] = build_shell_hook(&format!("sleep {AGENT_SLEEP_SECONDS} && {STOP_SERVER}"));
    let workload = Workload::start(2, build_spec(&[web, agent, build_server("no-hook", PORT + 2)]));

    let pod = &workload.list_pods()[0];
    let deletion_time = workload.delete_pod(pod);
    let [web_seconds, agent_seconds, no_hook_seconds] =
        ["web", "agent", "no-hook"].map(|name| (workload.wait_for_clean_exit(pod, name) - deletion_time).num_seconds());

    assert!(web_seconds >= DRAIN_DELAY_SECONDS, "web exited after {web_seconds} s");
    assert!(no_hook_seconds >= DRAIN_DELAY_SECONDS, "no-hook exited after {no_hook_seconds} s");
    assert!(agent_seconds >= DRAIN_DELAY_SECONDS + AGENT_SLEEP_SECONDS, "agent exited after {agent_seconds} s");
    assert!(agent_seconds > web_seconds, "agent exited after {agent_seconds} s, and web after {web_seconds} s");
    let pod = workload.reload_pod(pod);
    assert_eq!(get_container_status(&pod, "web")["state"]["terminated"]["message"], "hook ran");
}
