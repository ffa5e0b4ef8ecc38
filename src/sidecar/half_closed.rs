//! Distinguishes a half-closed connection that is still receiving its response from one that the server leaked.
//!
//! Both are in CLOSE_WAIT. They differ in when data last moved, which only sock_diag(7) reports. It needs no privilege.

use anyhow::{Result, bail};
use netlink_packet_core::{NLM_F_DUMP, NLM_F_REQUEST, NetlinkMessage, NetlinkPayload};
use netlink_packet_sock_diag::{
    AF_INET, AF_INET6, IPPROTO_TCP, SockDiagMessage,
    inet::{ExtensionFlags, InetRequest, InetResponse, SocketId, StateFlags, nlas::Nla},
};
use netlink_sys::Socket;

/// A half-closed connection without data for this long counts as leaked.
const IDLE_TIMEOUT_MILLISECONDS: u32 = 10_000;

/// Returns whether data has recently moved on a half-closed connection to one of `ports`.
pub fn is_any_active(ports: &[u16]) -> Result<bool> {
    Ok(scan_family(AF_INET, ports)? || scan_family(AF_INET6, ports)?)
}

fn scan_family(family: u8, ports: &[u16]) -> Result<bool> {
    let socket = Socket::new(libc::NETLINK_SOCK_DIAG)?;
    // The kernel queues each part of a dump before it is read, so a read never has to block.
    socket.set_nonblocking(true)?;
    socket.send(&encode_request(family), 0)?;
    loop {
        let (datagram, _) = socket.recv_from_full()?;
        let mut offset = 0;
        while let Some(bytes) = datagram.get(offset..).filter(|bytes| !bytes.is_empty()) {
            let message = NetlinkMessage::<SockDiagMessage>::deserialize(bytes)?;
            offset += (message.header.length as usize).next_multiple_of(4);
            match message.payload {
                NetlinkPayload::InnerMessage(SockDiagMessage::InetResponse(response)) => {
                    if is_active(&response, ports) {
                        return Ok(true);
                    }
                }
                NetlinkPayload::Done(done) if done.code == 0 => return Ok(false),
                other => bail!("unexpected sock_diag message {other:?}"),
            }
        }
    }
}

fn encode_request(family: u8) -> Vec<u8> {
    let mut request = NetlinkMessage::from(SockDiagMessage::InetRequest(InetRequest {
        family,
        protocol: IPPROTO_TCP,
        extensions: ExtensionFlags::INFO,
        states: StateFlags::CLOSE_WAIT,
        socket_id: SocketId::new_v4(),
    }));
    request.header.flags = NLM_F_REQUEST | NLM_F_DUMP;
    request.finalize();
    let mut bytes = vec![0; request.buffer_len()];
    request.serialize(&mut bytes);
    bytes
}

fn is_active(socket: &InetResponse, ports: &[u16]) -> bool {
    let is_idle = |attribute: &Nla| match attribute {
        Nla::TcpInfo(info) => info.last_data_sent.min(info.last_data_recv) >= IDLE_TIMEOUT_MILLISECONDS,
        _ => false,
    };
    // A socket without an inode was never accepted, as when a TCP probe finds a server that only listens.
    ports.contains(&socket.header.socket_id.source_port) && socket.header.inode != 0 && !socket.nlas.iter().any(is_idle)
}
