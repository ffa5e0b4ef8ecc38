//! HTTP requests to the pod's own containers.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    pin::pin,
    time::Duration,
};

use anyhow::Result;
use http_body_util::BodyExt;
use hyper::{
    Method, Request, Response, StatusCode,
    body::Incoming,
    client::conn::http1,
    header::{ACCEPT, CONNECTION, CONTENT_LENGTH, HOST, USER_AGENT},
};
use hyper_util::rt::TokioIo;
use tokio::{net::TcpStream, time::timeout};

use crate::config::wait_for::LocalUrl;

const LOOPBACK_ADDRESSES: [IpAddr; 2] = [IpAddr::V4(Ipv4Addr::LOCALHOST), IpAddr::V6(Ipv6Addr::LOCALHOST)];
/// The limit for a response's headers, and for each chunk of its body.
const MAX_BUFFER_BYTES: usize = 32 * 1024;
const DISCARD_BODY_TIMEOUT: Duration = Duration::from_millis(100);

/// Sends one request without a body, and lets `read` stream the response. Redirects are not followed.
///
/// Returns `None` if the port refuses the connection. The connection is closed on return, so it never counts as work.
pub async fn send_request<T>(
    method: Method,
    url: &LocalUrl,
    read: impl AsyncFnOnce(Response<Incoming>) -> Result<T>,
) -> Result<Option<T>> {
    let Some(stream) = connect_to_loopback(url.port).await? else { return Ok(None) };
    let mut request = Request::builder()
        .uri(&url.path)
        .header(HOST, format!("localhost:{}", url.port))
        .header(USER_AGENT, "gracedelete-wait")
        .header(ACCEPT, "*/*")
        .header(CONNECTION, "close");
    if method == Method::POST {
        // Some servers answer 411 to a POST without it, and hyper omits it for an empty body.
        request = request.header(CONTENT_LENGTH, 0);
    }
    let request = request.method(method).body(String::new())?;
    let mut builder = http1::Builder::new();
    let (mut sender, connection) =
        builder.title_case_headers(true).max_buf_size(MAX_BUFFER_BYTES).handshake(TokioIo::new(stream)).await?;
    let mut exchange = pin!(async { read(sender.send_request(request).await?).await.map(Some) });
    tokio::select! {
        result = &mut exchange => return result,
        // An error of the connection reaches the exchange too.
        _ = connection => {}
    }
    exchange.await
}

/// Discards the body first, since many servers log an error if their client disconnects before its end.
pub async fn read_status(mut response: Response<Incoming>) -> StatusCode {
    let _ = timeout(DISCARD_BODY_TIMEOUT, async { while let Some(Ok(_)) = response.frame().await {} }).await;
    response.status()
}

async fn connect_to_loopback(port: u16) -> io::Result<Option<TcpStream>> {
    for address in LOOPBACK_ADDRESSES {
        match TcpStream::connect((address, port)).await {
            Ok(stream) => {
                // Closing with a reset leaves no half-closed socket in the server, which would count as work.
                stream.set_zero_linger()?;
                return Ok(Some(stream));
            }
            // A pod without IPv6 fails with one of several errors, and nothing listens there.
            Err(error) if error.kind() == io::ErrorKind::ConnectionRefused || address.is_ipv6() => {}
            Err(error) => return Err(error),
        }
    }
    Ok(None)
}
