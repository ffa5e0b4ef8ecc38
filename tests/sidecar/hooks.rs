//! When a container's hook is answered, and what the termination message says.

use std::{
    net::TcpListener,
    thread::sleep,
    time::{Duration, Instant},
};

use crate::fixtures::*;

#[test]
fn idle_pod_waits_for_the_drain_delay_on_each_address_family() {
    for ip in list_loopback_ips() {
        let (_socket, port) = reserve_closed_port();
        let mut sidecar = Sidecar::start(&format!("--for connections --ports {port} --drain-delay 1s"));
        sidecar.call_own_hook();
        let called_at = Instant::now();
        sidecar.assert_wait_ends(sidecar.send_get(ip, "/secret/web"), COMPLETED);
        assert!(called_at.elapsed() >= Duration::from_secs(1));
        assert!(sidecar.terminate().starts_with(COMPLETED));
    }
}

#[test]
fn deadline_ends_the_wait_no_earlier_than_the_drain_delay_and_names_the_pending_work() {
    for flags in ["--deadline 1s", "--deadline 0 --drain-delay 1s"] {
        let ((mut sidecar, app), called_at) = (Sidecar::start_busy(flags), Instant::now());
        sidecar.assert_wait_ends(sidecar.delete_pod(), DEADLINE_EXCEEDED);
        assert!(called_at.elapsed() >= Duration::from_secs(1));
        let (message, pending_work) = (sidecar.terminate(), format!("localhost:{}/idle answers 503", app.port));
        assert!(message.starts_with(DEADLINE_EXCEEDED) && message.ends_with(&pending_work), "{message}");
    }
}

#[test]
fn idle_pod_completes_when_the_deadline_equals_the_drain_delay() {
    let app = App::start("127.0.0.1", format_response(200, ""));
    Sidecar::start(&format!("--for http://localhost:{}/ --deadline 1s --drain-delay 1s", app.port)).assert_idle();
}

#[test]
fn deadline_ends_a_check_that_gets_no_response() {
    let (sidecar, app) = Sidecar::start_busy("--deadline 1s");
    app.set_response(String::new());
    assert_eq!(sidecar.delete_pod().read_status(), Some(200));
    assert!(sidecar.wait_for_log(DEADLINE_EXCEEDED).contains("no response"));
}

#[test]
fn container_restart_waits_for_the_drain_delay_and_checks_no_work() {
    for (drain_delay, expected_seconds) in [("0", 2), ("3s", 3)] {
        let (mut sidecar, app) = Sidecar::start_busy(&format!("--drain-delay {drain_delay}"));
        let called_at = Instant::now();
        assert_eq!(sidecar.call_container_hook().read_status(), Some(200));
        assert!(called_at.elapsed() >= Duration::from_secs(expected_seconds));
        assert_eq!((app.count_unread_requests(), sidecar.terminate().as_str()), (0, ""));
    }
}

#[test]
fn deletion_after_a_container_restart_gets_the_whole_wait() {
    let (sidecar, app) = Sidecar::start_busy("");
    assert_eq!(sidecar.call_container_hook().read_status(), Some(200));
    let call = sidecar.delete_pod();
    app.wait_for_request();
    assert!(call.is_pending());
}

#[test]
fn own_hook_may_arrive_after_the_containers() {
    let (sidecar, app) = Sidecar::start_busy("--drain-delay 5s");
    let call = sidecar.call_container_hook();
    assert!(call.is_pending());
    sidecar.call_own_hook();
    app.wait_for_request();
    assert!(call.is_pending());
    app.set_response(format_response(200, ""));
    sidecar.assert_wait_ends(call, COMPLETED);
}

#[test]
fn container_with_extra_seconds_outlasts_the_wait() {
    let (sidecar, app) = Sidecar::start_busy("");
    let (web, proxy) = (sidecar.delete_pod(), sidecar.send_get("127.0.0.1", "/secret/proxy?extraSeconds=2"));
    assert!(web.is_pending() && proxy.is_pending());
    let work_ended_at = Instant::now();
    app.set_response(format_response(200, ""));
    assert_eq!((web.read_status(), proxy.read_status()), (Some(200), Some(200)));
    assert!(work_ended_at.elapsed() >= Duration::from_secs(2));
}

#[test]
fn sigterm_during_the_wait_reports_the_pending_work() {
    let (mut sidecar, _app) = Sidecar::start_busy("");
    let call = sidecar.delete_pod();
    sidecar.wait_for_log("answers 503");
    let message = sidecar.terminate();
    assert!(message.starts_with("GracePeriodExpired after") && message.ends_with("answers 503"), "{message}");
    assert_eq!(call.read_status(), None);
}

#[test]
fn sidecar_sets_no_timer_until_a_hook_is_called() {
    let (sidecar, _app) = Sidecar::start_busy("");
    sleep(OBSERVATION_PERIOD);
    let switch_count = sidecar.read_process_status("voluntary_ctxt_switches");
    sleep(OBSERVATION_PERIOD * 2);
    assert_eq!(sidecar.read_process_status("voluntary_ctxt_switches"), switch_count);
}

#[test]
fn arguments_stored_by_0_2_0_still_start_the_sidecar() {
    let sidecar = Sidecar::start("--for=connections --ports=8080 --liveness=web=http://localhost:8080/alive");
    assert_eq!(sidecar.call_container_hook().read_status(), Some(200));
}

#[test]
fn invalid_flags_are_refused_with_the_cause() {
    let used_port = TcpListener::bind("127.0.0.1:0").unwrap();
    for (mut command, cause) in [
        (build_wait_command("--for connections"), "needs --ports"),
        (build_wait_command("--for http://127.0.0.2/idle"), "the host must be localhost"),
        (build_wait_command("--notify connections"), "it must be a URL"),
        (build_wait_command("--path a/b"), "letters, digits"),
        (build_wait_command(&format!("--port {}", used_port.local_addr().unwrap().port())), "cannot listen"),
        (build_command(&format!("pre-stop --port {}", used_port.local_addr().unwrap().port())), "cannot reach"),
    ] {
        let output = command.output().unwrap();
        assert!(!output.status.success() && String::from_utf8_lossy(&output.stderr).contains(cause), "{output:?}");
    }
}
