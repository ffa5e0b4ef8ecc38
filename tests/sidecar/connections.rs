//! `--for connections`.

use std::{
    io::{Read, Write},
    net::{Shutdown, TcpListener, TcpStream},
    thread::sleep,
    time::Duration,
};

use crate::fixtures::*;

#[test]
fn open_connections_keep_the_pod_until_the_last_closes() {
    for ip in list_loopback_ips() {
        let (sidecar, listener) = Sidecar::start_for_connections(ip);
        let mut connections: Vec<_> = (0..3).map(|_| open_connection(&listener)).collect();
        let call = sidecar.delete_pod();
        sidecar.wait_for_log(&format!("3 connections open on :{}", listener.local_addr().unwrap().port()));
        connections.truncate(1);
        assert!(call.is_pending());
        connections.clear();
        sidecar.assert_wait_ends(call, COMPLETED);
    }
}

#[test]
fn connection_from_a_mesh_proxy_counts() {
    let (sidecar, listener) = Sidecar::start_for_connections("127.0.0.1");
    let _proxy = connect_from("127.0.0.6", listener.local_addr().unwrap());
    assert!(sidecar.delete_pod().is_pending());
}

#[test]
fn connections_to_other_ports_do_not_count() {
    let (sidecar, _listener) = Sidecar::start_for_connections("127.0.0.1");
    let _other = open_connection(&TcpListener::bind("127.0.0.1:0").unwrap());
    sidecar.assert_idle();
}

#[test]
fn probes_do_not_keep_the_pod() {
    let (sidecar, listener) = Sidecar::start_for_connections("127.0.0.1");
    let mut call = None;
    let is_answered = (0..120).any(|_| {
        let probe = open_connection(&listener);
        let call = call.get_or_insert_with(|| sidecar.delete_pod());
        sleep(Duration::from_millis(200));
        drop(probe);
        !call.is_pending_after(Duration::from_millis(300))
    });
    assert!(is_answered);
    sidecar.assert_wait_ends(call.unwrap(), COMPLETED);
}

#[test]
fn tcp_probe_that_was_never_accepted_does_not_count() {
    for ip in list_loopback_ips() {
        let (sidecar, listener) = Sidecar::start_for_connections(ip);
        drop(TcpStream::connect(listener.local_addr().unwrap()).unwrap());
        sidecar.assert_idle();
    }
}

#[test]
fn half_closed_connection_counts_until_no_data_has_moved_for_ten_seconds() {
    let (sidecar, listener) = Sidecar::start_for_connections("127.0.0.1");
    let (client, mut server) = open_connection(&listener);
    client.shutdown(Shutdown::Write).unwrap();
    let call = sidecar.delete_pod();
    // 12 s in total, which is longer than the idle timeout.
    for _ in 0..10 {
        server.write_all(b"more").unwrap();
        assert!(call.is_pending());
    }
    sidecar.assert_wait_ends(call, COMPLETED);
}

#[test]
fn unsent_response_counts_after_the_server_has_closed() {
    let (sidecar, listener) = Sidecar::start_for_connections("127.0.0.1");
    let (mut client, mut server) = open_connection(&listener);
    server.set_nonblocking(true).unwrap();
    while server.write(&[0; 65536]).is_ok() {}
    drop(server);
    let call = sidecar.delete_pod();
    assert!(call.is_pending());
    client.read_to_end(&mut Vec::new()).unwrap();
    sidecar.assert_wait_ends(call, COMPLETED);
}

#[test]
fn sidecars_own_checks_do_not_count() {
    let app = App::start("127.0.0.1", format_response(200, ""));
    Sidecar::start(&format!("--for http://localhost:{0}/,connections --ports {0}", app.port)).assert_idle();
}
