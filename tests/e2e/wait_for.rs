//! `gracedelete.io/wait-for`, with the sidecar running from the image under test.

use std::{thread, time::Duration};

use serde_json::{Value, json};

use crate::{
    cluster::DRAIN_DELAY_SECONDS,
    harness::app::{annotated, merged},
    workload::{PORT, Workload, assert_stays_true, build_web_container, get_container_status, get_name, wait_until},
};

const WAIT_FOR: &str = "gracedelete.io/wait-for";

#[track_caller]
fn assert_serves_past_drain_delay(workload: &Workload, pod: &Value) {
    assert_stays_true(Duration::from_secs(DRAIN_DELAY_SECONDS as u64 + 10), "the deleted pod serves", || {
        workload.send_request(pod, "ready").is_ok()
    });
}

#[test]
fn open_connection_delays_shutdown_until_its_response_is_complete() {
    let workload = Workload::start(2, annotated(json!({WAIT_FOR: "connections"})));
    let pod = &workload.list_pods()[0];
    // Not scoped: a failed assertion must not wait for a response that never comes.
    let (api, path) = (workload.cluster.api.clone(), workload.get_proxy_path(get_name(pod), "cgi-bin/await/done"));
    let long_request = thread::spawn(move || api.get(&path));
    wait_until("the server has accepted the long request", || workload.send_request(pod, "awaiting").is_ok());

    workload.delete_pod(pod);
    assert_serves_past_drain_delay(&workload, pod);
    workload.create_file(pod, "done");

    workload.wait_for_clean_exit(pod, "web");
    assert_eq!(long_request.join().unwrap().message(), "complete\n");
}

#[test]
fn busy_worker_is_notified_and_runs_until_idle() {
    let annotations = json!({
        WAIT_FOR: format!("http://localhost:{PORT}/idle"),
        "gracedelete.io/notify": format!("http://localhost:{PORT}/cgi-bin/touch/notified"),
    });
    let workload = Workload::start(2, annotated(annotations));
    let pod = &workload.list_pods()[0];
    assert_eq!(workload.send_request(pod, "notified").code, 404);

    workload.delete_pod(pod);
    assert_serves_past_drain_delay(&workload, pod);
    wait_until("the worker is notified", || workload.send_request(pod, "notified").is_ok());
    workload.create_file(pod, "idle");

    workload.wait_for_clean_exit(pod, "web");
}

#[test]
fn liveness_restart_does_not_wait_for_busy_worker() {
    let probe =
        json!({"exec": {"command": ["test", "!", "-e", "/tmp/broken"]}, "periodSeconds": 2, "timeoutSeconds": 30});
    let containers =
        json!({"template": {"spec": {"containers": [build_web_container(json!({"livenessProbe": probe}))]}}});
    let annotations = annotated(json!({WAIT_FOR: format!("http://localhost:{PORT}/idle")}));
    let workload = Workload::start(1, merged(containers, annotations));
    let pod = &workload.list_pods()[0];
    assert!(pod["spec"]["initContainers"].is_array(), "no sidecar was injected: {pod}");

    workload.create_file(pod, "broken").ok();

    wait_until("the container restarts", || {
        get_container_status(&workload.reload_pod(pod), "web")["restartCount"] == 1
    });
}
