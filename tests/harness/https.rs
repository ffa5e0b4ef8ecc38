//! Talking to gracedelete's HTTPS port directly, and serving other people's webhooks.

use std::{
    io::{self, BufRead, BufReader, Read, Write},
    net::TcpStream,
    sync::Arc,
};

use base64::prelude::{BASE64_STANDARD, Engine};
use http_body_util::BodyExt;
use hyper::{Request, Response, body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use rustls::{
    ClientConfig, ClientConnection, RootCertStore, ServerConfig, StreamOwned,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
};
use serde_json::{Value, json};

use super::{
    RUNTIME, WAIT_TIMEOUT,
    app::{App, merged},
    world::World,
};

fn provider() -> Arc<rustls::crypto::CryptoProvider> {
    Arc::new(rustls::crypto::aws_lc_rs::default_provider())
}

/// One replica's HTTPS port, with what the API server knows of it.
pub struct Endpoint {
    pub port: u16,
    pub token: String,
    tls: Arc<ClientConfig>,
}

pub struct Connection(pub BufReader<StreamOwned<ClientConnection, TcpStream>>);

impl World {
    pub fn endpoint(&self, replica: usize) -> Endpoint {
        let mut roots = RootCertStore::empty();
        roots.add(CertificateDer::from_pem_slice(self.secret("ca.crt").as_bytes()).unwrap()).unwrap();
        let tls = ClientConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_root_certificates(roots)
            .with_no_client_auth();
        Endpoint { port: self.replica(replica).port, token: self.secret("token"), tls: Arc::new(tls) }
    }
}

impl Endpoint {
    pub fn connect(&self) -> Connection {
        let stream = TcpStream::connect(("127.0.0.1", self.port)).unwrap();
        stream.set_nodelay(true).and(stream.set_read_timeout(Some(WAIT_TIMEOUT))).unwrap();
        let tls = ClientConnection::new(self.tls.clone(), "gracedelete.gracedelete.svc".try_into().unwrap()).unwrap();
        Connection(BufReader::new(StreamOwned::new(tls, stream)))
    }

    /// The head of a POST to `stage` whose body is said to be this long.
    pub fn head(&self, stage: &str, length: usize) -> String {
        format!(
            "POST /{}/{stage} HTTP/1.1\r\nHost: test\r\nContent-Type: application/json\r\nContent-Length: {length}\r\n\r\n",
            self.token
        )
    }

    pub fn request(&self, stage: &str, body: &str) -> String {
        self.head(stage, body.len()) + body
    }

    /// The `response` to a review.
    #[track_caller]
    pub fn review(&self, review: &Value) -> Value {
        let (code, body) = self.connect().exchange(self.request("validate", &review.to_string())).unwrap();
        assert_eq!(code, 200, "{body}");
        serde_json::from_str::<Value>(&body).unwrap()["response"].take()
    }
}

impl Connection {
    pub fn send(&mut self, bytes: impl AsRef<[u8]>) -> io::Result<()> {
        self.0.get_mut().write_all(bytes.as_ref()).and_then(|()| self.0.get_mut().flush())
    }

    /// The status code and the body.
    pub fn exchange(&mut self, request: impl AsRef<[u8]>) -> io::Result<(u16, String)> {
        self.send(request)?;
        let (mut code, mut length, mut line) = (None, 0, String::new());
        while line != "\r\n" {
            line.clear();
            if self.0.read_line(&mut line)? == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
            code = code.or_else(|| line.split(' ').nth(1)?.parse().ok());
            length = line.strip_prefix("content-length: ").map_or(length, |length| length.trim().parse().unwrap());
        }
        let mut body = vec![0; length];
        self.0.read_exact(&mut body)?;
        Ok((code.unwrap(), String::from_utf8(body).unwrap()))
    }
}

/// A review as the API server sends it, of a request with these fields.
pub fn review(request: Value) -> Value {
    let base = json!({"uid": "00000000-0000-4000-8000-000000000000", "kind": {"group": "", "version": "v1", "kind": "Pod"}, "dryRun": false});
    json!({"kind": "AdmissionReview", "apiVersion": "admission.k8s.io/v1", "request": merged(base, request)})
}

pub fn delete_review(pod: &Value) -> Value {
    review(json!({
        "operation": "DELETE", "name": pod["metadata"]["name"], "namespace": pod["metadata"]["namespace"], "oldObject": pod,
        "userInfo": {"username": super::app::STATEFULSET}, "options": {"gracePeriodSeconds": 30},
    }))
}

pub fn eviction_review(pod: &Value) -> Value {
    let (name, namespace) = (&pod["metadata"]["name"], &pod["metadata"]["namespace"]);
    review(json!({
        "operation": "CREATE", "kind": {"group": "policy", "kind": "Eviction"}, "name": name, "namespace": namespace,
        "userInfo": {"username": "drainer"}, "object": {"metadata": {"name": name}},
    }))
}

impl App<'_> {
    /// Registers another `Validating` or `Mutating` webhook for this namespace, after ours by name.
    /// `answer` turns a review's request into its response.
    pub fn other_webhook(
        &self,
        kind: &str,
        operation: &str,
        resource: &str,
        answer: impl Fn(&Value) -> Value + Send + Sync + 'static,
    ) {
        let serving = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
        let key = PrivateKeyDer::try_from(serving.signing_key.serialize_der()).unwrap();
        let tls = ServerConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_no_client_auth()
            .with_single_cert(vec![serving.cert.der().clone()], key)
            .unwrap();
        let listener = RUNTIME.block_on(tokio::net::TcpListener::bind("127.0.0.1:0")).unwrap();
        let url = format!("https://{}/", listener.local_addr().unwrap());
        let (acceptor, answer) = (tokio_rustls::TlsAcceptor::from(Arc::new(tls)), Arc::new(answer));
        let service = service_fn(move |request: Request<Incoming>| {
            let answer = answer.clone();
            async move {
                let mut review: Value = serde_json::from_slice(&request.into_body().collect().await?.to_bytes())?;
                let request = review["request"].take();
                review["response"] = merged(answer(&request), json!({"uid": request["uid"]}));
                anyhow::Ok(Response::builder().header("content-type", "application/json").body(review.to_string())?)
            }
        });
        RUNTIME.spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                let Ok(stream) = acceptor.accept(stream).await else { continue };
                tokio::spawn(http1::Builder::new().serve_connection(TokioIo::new(stream), service.clone()));
            }
        });
        self.api.apply(&json!({
            "apiVersion": "admissionregistration.k8s.io/v1", "kind": format!("{kind}WebhookConfiguration"), "metadata": {"name": self.namespace},
            "webhooks": [{
                "name": "other.test.example", "admissionReviewVersions": ["v1"], "sideEffects": "None",
                "clientConfig": {"url": url, "caBundle": BASE64_STANDARD.encode(serving.cert.pem())},
                "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": self.namespace}},
                "rules": [{"apiGroups": [""], "apiVersions": ["v1"], "operations": [operation], "resources": [resource]}],
            }],
        }));
    }
}
