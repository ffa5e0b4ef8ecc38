//! Bad input to the HTTPS port.

use std::io::{Read, Write};

use serde_json::json;

use crate::{
    WORLD,
    harness::https::{delete_review, review},
};

#[test]
fn a_review_without_the_token_gets_404_before_its_body_is_read() {
    let endpoint = WORLD.endpoint(0);
    for path in ["/", "/validate", &format!("/{}/validate", "0".repeat(48)), &format!("/{}0/validate", endpoint.token)]
    {
        let head = format!(
            "POST {path} HTTP/1.1\r\nHost: test\r\nContent-Type: application/json\r\nContent-Length: 999\r\n\r\n"
        );
        assert_eq!(endpoint.connect().exchange(head).unwrap().0, 404, "{path}");
    }
}

#[test]
fn each_malformed_request_gets_a_4xx_that_names_the_cause() {
    let endpoint = WORLD.endpoint(0);
    let whole = delete_review(&json!({"metadata": {"name": "web", "namespace": "default"}})).to_string();
    let nested = whole.replace(r#""name":"web""#, &format!(r#""name":{}"#, "[".repeat(500_000)));
    let update = review(json!({"operation": "UPDATE"})).to_string();
    let body = |body: &str| endpoint.request("validate", body);
    for (request, code, cause) in [
        (body(&whole), 200, r#""allowed":true"#),
        (body(&whole).replace("application/json", "Application/JSON; charset=utf-8"), 200, r#""allowed":true"#),
        (body(&whole[..whole.len() / 2]), 400, "EOF"),
        (body(""), 400, "EOF"),
        (body(&nested), 400, "well-formed"),
        (body(&whole.replace("AdmissionReview", "Pod")), 400, "AdmissionReview"),
        (body(&update), 400, "DELETE of a Pod"),
        (body(&whole).replace("application/json", "text/plain"), 415, "content type"),
        (endpoint.head("validate", 13 << 20), 413, "12 MiB"),
        (endpoint.head("validate", 100) + "{", 408, "within 5s"),
    ] {
        let answer = endpoint.connect().exchange(request).unwrap();
        assert!(answer.0 == code && answer.1.contains(cause), "wanted {code} {cause}: {answer:?}");
    }
}

#[test]
fn a_review_as_large_as_an_api_server_sends_is_answered() {
    let pod = json!({"metadata": {"name": "web", "namespace": "default", "managedFields": ["x".repeat(8 << 20)]}});
    assert_eq!(WORLD.endpoint(0).review(&delete_review(&pod))["allowed"], true);
}

#[test]
fn idle_connections_and_failed_handshakes_are_closed_and_keep_nobody_out() {
    let endpoint = WORLD.endpoint(0);
    let mut strangers: Vec<_> =
        (0..200).map(|_| std::net::TcpStream::connect(("127.0.0.1", endpoint.port)).unwrap()).collect();
    strangers.iter_mut().take(100).for_each(|stream| stream.write_all(b"GET / HTTP/1.1\r\n\r\n").unwrap());
    assert_eq!(endpoint.review(&delete_review(&json!({})))["allowed"], true);
    for mut stream in strangers {
        stream.set_read_timeout(Some(crate::harness::WAIT_TIMEOUT)).unwrap();
        let ended = stream.read_to_end(&mut Vec::new());
        assert!(!ended.is_err_and(|error| error.kind() == std::io::ErrorKind::WouldBlock));
    }
}
