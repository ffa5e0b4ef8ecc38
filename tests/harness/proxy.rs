//! Stands between gracedelete and the API server, to record its calls and to break them.

use std::{
    sync::{
        Arc, Weak,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use axum::body::Body;
use futures::StreamExt;
use http_body_util::BodyExt;
use hyper::{Request, Response, body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use serde_json::json;
use tokio::{net::TcpListener, time::sleep};
use tokio_util::sync::CancellationToken;

use super::{
    RUNTIME,
    api::{Api, ResourceVersions},
};

#[derive(Clone, Debug)]
pub struct Call {
    pub replica: usize,
    pub method: String,
    /// With its query.
    pub path: String,
    pub body: String,
    /// 0 until the API server has answered.
    pub code: u16,
}

impl Call {
    pub fn is_watch(&self) -> bool {
        self.path.contains("watch=true")
    }

    pub fn is_dry_run(&self) -> bool {
        self.body.contains("dryRun")
    }

    pub fn is_write(&self) -> bool {
        self.method != "GET" && !self.is_dry_run()
    }

    pub fn is_on_pods(&self) -> bool {
        self.path.contains("/pods")
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Fault {
    Slow(f64),
    Status(u16),
    /// The connection drops before the API server has the call.
    Cut,
    /// The connection drops after the API server has acted on the call.
    LoseAnswer,
}

type Rule = Box<dyn FnMut(&Call) -> Option<Fault> + Send>;

#[derive(Default)]
pub struct Proxy {
    calls: Mutex<Vec<Call>>,
    rule: Mutex<Option<Rule>>,
    muted: Mutex<Option<String>>,
    watches: Mutex<CancellationToken>,
    /// For each cluster-wide watch, its resource and the latest version forwarded. The counter is dropped with the watch.
    delivered_versions: Mutex<Vec<(String, Weak<AtomicU64>)>>,
}

/// The decimal number that follows the first `prefix` in `text`.
fn parse_number_after(text: &str, prefix: &str) -> Option<u64> {
    text.split_once(prefix)?.1.split(|character: char| !character.is_ascii_digit()).next()?.parse().ok()
}

impl Proxy {
    pub fn calls(&self) -> Vec<Call> {
        self.calls.lock().clone()
    }

    pub fn inject(&self, rule: impl FnMut(&Call) -> Option<Fault> + Send + 'static) {
        *self.rule.lock() = Some(Box::new(rule));
    }

    /// Drops every watch event that contains `text`.
    pub fn mute(&self, text: &str) {
        *self.muted.lock() = Some(text.into());
    }

    pub fn heal(&self) {
        self.rule.lock().take();
        self.muted.lock().take();
    }

    pub fn cut_watches(&self) {
        std::mem::take(&mut *self.watches.lock()).cancel();
    }

    /// Whether each open watch has been sent the version that `versions` has for its resource.
    pub fn has_delivered(&self, versions: &ResourceVersions) -> bool {
        self.delivered_versions.lock().iter().all(|(resource, delivered)| {
            delivered.upgrade().zip(versions.get(resource)).is_none_or(|(it, expected)| it.load(Relaxed) >= *expected)
        })
    }

    fn register_watch(&self, path: &str) -> Arc<AtomicU64> {
        let delivered = Arc::new(AtomicU64::new(parse_number_after(path, "resourceVersion=").unwrap_or(0)));
        let (collection, query) = path.split_once('?').unwrap();
        let is_narrowed =
            query.contains("fieldSelector") || query.contains("labelSelector") && !query.contains("protected");
        if !collection.contains("/namespaces/") && !is_narrowed {
            let resource = collection.rsplit('/').next().unwrap().to_owned();
            self.delivered_versions.lock().push((resource, Arc::downgrade(&delivered)));
        }
        delivered
    }

    /// Returns the URL for one replica. `upstream` must carry no credentials of its own.
    pub fn listen(self: &Arc<Self>, replica: usize, upstream: Api) -> String {
        let listener = RUNTIME.block_on(TcpListener::bind("127.0.0.1:0")).unwrap();
        let (url, proxy) = (format!("http://{}", listener.local_addr().unwrap()), self.clone());
        RUNTIME.spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                let _ = stream.set_nodelay(true);
                let (proxy, upstream) = (proxy.clone(), upstream.clone());
                let service = service_fn(move |request| proxy.clone().forward(replica, upstream.clone(), request));
                tokio::spawn(http1::Builder::new().serve_connection(TokioIo::new(stream), service));
            }
        });
        url
    }

    async fn forward(
        self: Arc<Self>,
        replica: usize,
        upstream: Api,
        request: Request<Incoming>,
    ) -> anyhow::Result<Response<Body>> {
        let (mut head, body) = request.into_parts();
        let body = body.collect().await?.to_bytes();
        let call = Call {
            replica,
            method: head.method.to_string(),
            path: head.uri.to_string(),
            body: String::from_utf8_lossy(&body).into(),
            code: 0,
        };
        let fault = self.rule.lock().as_mut().and_then(|rule| rule(&call));
        let index = {
            let mut calls = self.calls.lock();
            calls.push(call.clone());
            calls.len() - 1
        };
        match fault {
            Some(Fault::Slow(seconds)) => sleep(Duration::from_secs_f64(seconds)).await,
            Some(Fault::Status(code)) => {
                let status = json!({"kind": "Status", "apiVersion": "v1", "status": "Failure", "code": code, "message": "injected"});
                return Ok(Response::builder().status(code).body(status.to_string().into())?);
            }
            Some(Fault::Cut) => anyhow::bail!("cut"),
            Some(Fault::LoseAnswer) | None => {}
        }
        head.headers.remove("host");
        let cut = self.watches.lock().clone().cancelled_owned();
        let (head, body) = upstream.client.send(Request::from_parts(head, body.into())).await?.into_parts();
        self.calls.lock()[index].code = head.status.as_u16();
        anyhow::ensure!(!matches!(fault, Some(Fault::LoseAnswer)), "lost");
        if !call.is_watch() {
            return Ok(Response::from_parts(head, Body::new(body)));
        }
        let (mut pending, delivered) = (Vec::new(), self.register_watch(&call.path));
        let events = body.into_data_stream().take_until(cut).map(move |chunk| {
            pending.extend(chunk?);
            let whole: Vec<u8> =
                pending.drain(..pending.iter().rposition(|byte| *byte == b'\n').map_or(0, |end| end + 1)).collect();
            let muted = self.muted.lock().clone();
            let lines = String::from_utf8_lossy(&whole);
            let versions = lines.lines().filter_map(|line| parse_number_after(line, r#""resourceVersion":""#));
            delivered.fetch_max(versions.max().unwrap_or(0), Relaxed);
            Ok::<String, kube::Error>(
                lines
                    .split_inclusive('\n')
                    .filter(|line| muted.as_ref().is_none_or(|text| !line.contains(text)))
                    .collect(),
            )
        });
        Ok(Response::from_parts(head, Body::from_stream(events)))
    }
}
