//! Callers of the sidecar's port other than the kubelet.

use crate::fixtures::*;

#[test]
fn request_that_is_not_a_hook_is_refused_and_starts_no_check() {
    let (sidecar, app) = Sidecar::start_busy("");
    sidecar.call_own_hook();
    for path in ["/", "/secret", "/secret/", "/secre/web", "/secrets/web", "/secret/web/more", "/secret/web?a=1"] {
        assert_eq!(sidecar.send_get("127.0.0.1", path).read_status(), Some(404), "{path}");
    }
    assert_ne!(sidecar.send_get("127.0.0.1", &"/a".repeat(8000)).read_status(), Some(200));
    assert_eq!(Call(sidecar.connect("127.0.0.1")).read_status(), None);
    assert_eq!(app.count_unread_requests(), 0);
}

#[test]
fn many_callers_neither_displace_the_kubelet_nor_exceed_the_heap_limit() {
    let (sidecar, app) = Sidecar::start_busy("");
    let earlier_call = sidecar.delete_pod();
    sidecar.wait_for_log("answers 503");
    let heap_kib_before = sidecar.read_process_status("RssAnon");
    let _silent_connections: Vec<_> = (0..150).map(|_| sidecar.connect("127.0.0.1")).collect();
    let mut other_calls: Vec<_> = (0..300).map(|_| sidecar.send_get("127.0.0.2", "/secret/web")).collect();
    assert_eq!(other_calls.pop().unwrap().read_status(), Some(429));
    let later_call = sidecar.call_container_hook();
    assert!(earlier_call.is_pending() && later_call.is_pending());
    let heap_growth_kib = sidecar.read_process_status("RssAnon") - heap_kib_before;
    // A release build has about 700 KiB at rest, and the limit is 2 MiB.
    assert!(heap_growth_kib < 1300, "the heap grew by {heap_growth_kib} KiB");
    app.set_response(format_response(200, ""));
    assert_eq!((earlier_call.read_status(), later_call.read_status()), (Some(200), Some(200)));
}
