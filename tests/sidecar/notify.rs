//! `--notify`: one POST when the pod is deleted.

use crate::fixtures::*;

fn start_notified_app() -> (App, String) {
    let app = App::start("127.0.0.1", format_response(200, ""));
    let flag = format!("--notify http://localhost:{}/quiet", app.port);
    (app, flag)
}

#[test]
fn each_url_gets_one_post_at_the_start_of_the_drain_delay() {
    let ((first, flag), (second, _)) = (start_notified_app(), start_notified_app());
    let sidecar = Sidecar::start(&format!("{flag},http://localhost:{}/drain --drain-delay 10m", second.port));
    let calls = [sidecar.delete_pod(), sidecar.delete_pod()];
    let request = first.wait_for_request();
    assert!(request[0] == "POST /quiet HTTP/1.1" && request.contains(&"Content-Length: 0".into()), "{request:?}");
    assert_eq!(second.wait_for_request()[0], "POST /drain HTTP/1.1");
    assert!(calls.iter().all(Call::is_pending));
    assert_eq!(first.count_unread_requests() + second.count_unread_requests(), 0);
}

#[test]
fn notify_without_work_completes_after_the_post() {
    let (app, flag) = start_notified_app();
    let sidecar = Sidecar::start(&flag);
    sidecar.assert_wait_ends(sidecar.delete_pod(), COMPLETED);
    assert_eq!(app.count_unread_requests(), 1);
}

#[test]
fn work_is_checked_only_after_the_post() {
    let (app, flag) = start_notified_app();
    let sidecar = Sidecar::start(&format!("{flag} --for http://localhost:{0}/idle,connections --ports {0}", app.port));
    sidecar.assert_wait_ends(sidecar.delete_pod(), COMPLETED);
    assert_eq!([0, 1].map(|_| app.wait_for_request().remove(0)), ["POST /quiet HTTP/1.1", "GET /idle HTTP/1.1"]);
}

#[test]
fn one_kind_of_hook_alone_sends_nothing() {
    let (app, flag) = start_notified_app();
    let sidecar = Sidecar::start(&flag);
    assert_eq!(sidecar.call_container_hook().read_status(), Some(200));
    // A Job's pod that completes after a container restart runs only the sidecar's hook.
    sidecar.call_own_hook();
    std::thread::sleep(OBSERVATION_PERIOD);
    assert_eq!(app.count_unread_requests(), 0);
}

#[test]
fn failed_post_is_logged_and_the_wait_continues() {
    let (_socket, closed_port) = reserve_closed_port();
    let [failing, silent] = [format_response(500, ""), String::new()].map(|it| App::start("127.0.0.1", it));
    for (port, cause) in [(closed_port, "refused"), (failing.port, "500"), (silent.port, "no response in 10s")] {
        let (sidecar, app) = Sidecar::start_busy(&format!("--notify http://localhost:{port}/quiet"));
        let call = sidecar.delete_pod();
        assert!(sidecar.wait_for_log("cannot notify").contains(cause), "{cause}");
        app.wait_for_request();
        assert!(call.is_pending());
    }
    assert_eq!((failing.count_unread_requests(), silent.count_unread_requests()), (1, 1));
}
