//! AdmissionReview v1, read and written.
//!
//! kube's own admission types would build the whole pod, which is most of a review's cost.

use std::{borrow::Cow, sync::Arc};

use base64::prelude::{BASE64_STANDARD, Engine};
use json_patch::PatchOperation;
use serde::{Deserialize, Serialize, de::IgnoredAny};

use super::validate::Subject;
use crate::{
    cluster::install::Stage,
    deletion::{
        caller::{AdmissionAttributes, Verb},
        verdict::Code,
    },
    model::{pod::Pod, record::clip},
};

const API_VERSION: &str = "admission.k8s.io/v1";
const KIND: &str = "AdmissionReview";

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the body is not a well-formed AdmissionReview: {0}")]
    Json(String),
    #[error("the kind must be AdmissionReview of admission.k8s.io/v1")]
    Kind,
    #[error("this path takes {0}")]
    Subject(&'static str),
}

/// What the API server asks about.
#[derive(Debug)]
pub enum Review {
    Create {
        pod: Box<Pod>,
    },
    Removal(Box<Removal>),
    /// `doctor` is checking that reviews get here.
    Probe,
}

#[derive(Debug)]
pub struct Removal {
    namespace: String,
    name: String,
    pod: Option<Arc<Pod>>,
    user: String,
    verb: Verb,
    dry_run: bool,
    options: DeleteOptions,
}

impl Removal {
    pub fn subject(&self) -> Subject<'_> {
        let ask = AdmissionAttributes {
            user: &self.user,
            verb: self.verb,
            dry_run: self.dry_run,
            grace_seconds: self.options.grace_period_seconds,
            uid: self.options.preconditions.as_ref().and_then(|preconditions| preconditions.uid.as_deref()),
        };
        // In a collection delete only the pod has a name.
        let name = self.pod.as_ref().map_or(&*self.name, |pod| &pod.name);
        Subject { namespace: &self.namespace, name, pod: self.pod.as_ref(), ask }
    }

    pub fn kind(&self) -> &'static str {
        if self.verb == Verb::Evict { "eviction" } else { "delete" }
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Envelope<'a, O> {
    #[serde(borrow, default)]
    api_version: Cow<'a, str>,
    #[serde(borrow, default)]
    kind: Cow<'a, str>,
    #[serde(borrow)]
    request: Option<Request<'a, O>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Request<'a, O> {
    uid: String,
    #[serde(borrow)]
    kind: Kind<'a>,
    #[serde(borrow)]
    operation: Cow<'a, str>,
    #[serde(default)]
    namespace: String,
    #[serde(default)]
    name: String,
    #[serde(default)]
    user_info: UserInfo,
    dry_run: Option<bool>,
    options: Option<DeleteOptions>,
    object: Option<O>,
    old_object: Option<Pod>,
}

#[derive(Deserialize)]
struct Kind<'a> {
    #[serde(borrow)]
    kind: Cow<'a, str>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct UserInfo {
    username: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Eviction {
    delete_options: Option<DeleteOptions>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct DeleteOptions {
    grace_period_seconds: Option<i64>,
    preconditions: Option<Preconditions>,
    dry_run: Vec<IgnoredAny>,
}

#[derive(Debug, Deserialize)]
struct Preconditions {
    uid: Option<String>,
}

/// Returns the review's UID and its subject.
pub fn parse(stage: Stage, body: &[u8]) -> Result<(String, Review), Error> {
    match stage {
        Stage::Mutate => {
            let request = open::<Box<Pod>>(body)?;
            let probe = request.is_probe(stage);
            let review = match (&*request.operation, &*request.kind.kind, request.object) {
                _ if probe => Review::Probe,
                ("CREATE", "Pod", Some(mut pod)) => {
                    // A controller leaves the namespace out of the pod that it posts.
                    Arc::make_mut(&mut pod.spec).namespace = request.namespace.into();
                    Review::Create { pod }
                }
                _ => return Err(Error::Subject("the CREATE of a Pod, with its object")),
            };
            Ok((request.uid, review))
        }
        Stage::Validate => removal(open(body)?),
    }
}

fn open<'a, O: Deserialize<'a>>(body: &'a [u8]) -> Result<Request<'a, O>, Error> {
    // serde quotes the value that it did not expect, which could be megabytes long.
    let malformed = |error: &dyn std::error::Error| Error::Json(clip(&error.to_string()).into());
    // One check of the whole body is faster than one for each string.
    let text = str::from_utf8(body).map_err(|error| malformed(&error))?;
    let envelope: Envelope<O> = serde_json::from_str(text).map_err(|error| malformed(&error))?;
    if envelope.kind != KIND || envelope.api_version != API_VERSION {
        return Err(Error::Kind);
    }
    envelope.request.ok_or(Error::Subject("a review with a request in it"))
}

impl<O> Request<'_, O> {
    fn is_probe(&self, stage: Stage) -> bool {
        self.kind.kind == "Eviction" && self.dry_run == Some(true) && self.name == stage.probe_pod()
    }
}

fn removal(request: Request<Eviction>) -> Result<(String, Review), Error> {
    if request.is_probe(Stage::Validate) {
        return Ok((request.uid, Review::Probe));
    }
    let (verb, options, pod) = match (&*request.operation, &*request.kind.kind, request.object, request.old_object) {
        ("DELETE", "Pod", _, Some(pod)) if request.name.is_empty() => {
            (Verb::DeleteCollection, request.options, Some(pod))
        }
        ("DELETE", "Pod", _, Some(pod)) => (Verb::Delete, request.options, Some(pod)),
        ("CREATE", "Eviction", Some(eviction), _) => (Verb::Evict, eviction.delete_options, None),
        _ => return Err(Error::Subject("the DELETE of a Pod, with its oldObject, or the CREATE of an Eviction")),
    };
    let options = options.unwrap_or_default();
    let removal = Removal {
        namespace: request.namespace,
        name: request.name,
        pod: pod.map(Arc::new),
        user: request.user_info.username,
        verb,
        // An eviction may state its dry run only in its own options.
        dry_run: request.dry_run == Some(true) || !options.dry_run.is_empty(),
        options,
    };
    Ok((request.uid, Review::Removal(Box::new(removal))))
}

/// The default allows the request as it is.
#[derive(Debug, Default)]
pub struct Answer {
    pub refusal: Option<(Code, String)>,
    pub patch: Vec<PatchOperation>,
    pub warnings: Vec<String>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Reply<'a> {
    api_version: &'a str,
    kind: &'a str,
    response: Response<'a>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Response<'a> {
    uid: &'a str,
    allowed: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    status: Option<Status<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    patch_type: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    patch: Option<String>,
    #[serde(skip_serializing_if = "<[_]>::is_empty")]
    warnings: &'a [String],
}

#[derive(Serialize)]
struct Status<'a> {
    code: u16,
    /// client-go goes by the reason where it knows it, and by the code otherwise.
    reason: &'a str,
    message: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    details: Option<Details>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Details {
    retry_after_seconds: i64,
}

impl Answer {
    pub fn encode(&self, uid: &str) -> Vec<u8> {
        let status = self.refusal.as_ref().map(|(code, message)| {
            let (code, reason, retry_after) = match *code {
                Code::NotFound => (404, "NotFound", None),
                Code::Forbidden => (403, "Forbidden", None),
                Code::TooManyRequests { retry_after } => (429, "TooManyRequests", retry_after),
            };
            Status {
                code,
                reason,
                message,
                details: retry_after.map(|retry_after_seconds| Details { retry_after_seconds }),
            }
        });
        let patch = (!self.patch.is_empty())
            .then(|| BASE64_STANDARD.encode(serde_json::to_vec(&self.patch).unwrap_or_default()));
        let patch_type = patch.is_some().then_some("JSONPatch");
        let response = Response { uid, allowed: status.is_none(), status, patch_type, patch, warnings: &self.warnings };
        let mut bytes = Vec::with_capacity(512);
        // These types always serialize, and a Vec always takes the bytes.
        let _ = serde_json::to_writer(&mut bytes, &Reply { api_version: API_VERSION, kind: KIND, response });
        bytes
    }
}
