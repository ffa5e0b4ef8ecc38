//! `--for URL` and `--for URL#metric`.

use std::net::TcpListener;

use crate::fixtures::*;

fn start_for_metric(response: String) -> (Sidecar, App) {
    let app = App::start("127.0.0.1", response);
    (Sidecar::start(&format!("--for http://localhost:{}/metrics#jobs", app.port)), app)
}

#[test]
fn url_keeps_the_pod_until_it_answers_2xx_on_either_address_family() {
    for ip in list_loopback_ips() {
        let app = App::start(ip, format_response(503, "busy"));
        let sidecar = Sidecar::start(&format!("--for http://localhost:{}/Idle?a=1", app.port));
        let call = sidecar.delete_pod();
        sidecar.wait_for_log("/Idle?a=1 answers 503");
        assert_eq!(app.wait_for_request()[0], "GET /Idle?a=1 HTTP/1.1");
        assert!(call.is_pending());
        app.set_response(format_response(204, ""));
        sidecar.assert_wait_ends(call, COMPLETED);
    }
}

#[test]
fn redirect_is_neither_followed_nor_success() {
    let (target, (sidecar, app)) = (App::start("127.0.0.1", format_response(200, "")), Sidecar::start_busy(""));
    let location = format!("http://127.0.0.1:{}/", target.port);
    app.set_response(format!("HTTP/1.1 302 X\r\nLocation: {location}\r\nContent-Length: 0\r\n\r\n"));
    let call = sidecar.delete_pod();
    sidecar.wait_for_log("answers 302");
    assert!(call.is_pending() && target.count_unread_requests() == 0);
}

#[test]
fn closed_port_counts_as_done() {
    let (_socket, port) = reserve_closed_port();
    Sidecar::start(&format!("--for http://localhost:{port}/idle,http://localhost:{port}/metrics#jobs")).assert_idle();
}

#[test]
fn metric_keeps_the_pod_until_it_sums_to_zero() {
    let (sidecar, app) = start_for_metric(format_response(200, "jobs{queue=\"a\"} 0\njobs{queue=\"b\"} 2\n"));
    let call = sidecar.delete_pod();
    sidecar.wait_for_log("jobs is 2");
    assert!(call.is_pending());
    app.set_response(format_response(200, "jobs{queue=\"a\"} 0\njobs_total 2\n"));
    sidecar.assert_wait_ends(call, ", waited for: jobs is 2");
}

#[test]
fn unreadable_metric_keeps_the_pod() {
    for (response, cause) in [
        (format_response(200, "job 0\n"), "no such metric"),
        (format_response(500, "jobs 0\n"), "500"),
        ("HTTP/1.1 200 X\r\nTransfer-Encoding: chunked\r\n\r\n7\r\njobs 0\n\r\nbroken\r\n".to_owned(), "body"),
    ] {
        let (sidecar, _app) = start_for_metric(response);
        let call = sidecar.delete_pod();
        assert!(sidecar.wait_for_log("cannot check").contains(cause) && call.is_pending(), "{cause}");
    }
}

#[test]
fn large_metrics_page_is_streamed() {
    let (sidecar, _app) = start_for_metric(format_response(200, &format!("{}\njobs 0\n", "x".repeat(16 << 20))));
    let peak_kib_before = sidecar.read_process_status("VmHWM");
    sidecar.assert_wait_ends(sidecar.delete_pod(), COMPLETED);
    assert!(sidecar.read_process_status("VmHWM") < peak_kib_before + 8192);
}

#[test]
fn every_item_must_be_done() {
    let (app, listener) =
        (App::start("127.0.0.1", format_response(503, "")), TcpListener::bind("127.0.0.1:0").unwrap());
    let port = listener.local_addr().unwrap().port();
    let sidecar = Sidecar::start(&format!("--for connections,http://localhost:{}/ --ports {port}", app.port));
    let (connection, call) = (open_connection(&listener), sidecar.delete_pod());
    sidecar.wait_for_log("1 connection open");
    drop(connection);
    app.wait_for_request();
    assert!(call.is_pending());
    app.set_response(format_response(200, ""));
    sidecar.assert_wait_ends(call, COMPLETED);
}
