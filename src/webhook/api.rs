//! NamespaceLimiter an HTTP request into a review, and an answer into an HTTP response.

use std::{sync::Arc, time::Duration};

use axum::{
    Router,
    body::HttpBody,
    extract::{Request, State},
    http::{StatusCode, header::CONTENT_TYPE},
    response::{IntoResponse, Response},
    routing::post,
};
use chrono::Utc;
use futures::TryStreamExt;
use tokio::{
    sync::SemaphorePermit,
    time::{Instant, timeout},
};

use super::{
    Server,
    review::{self, Answer, Review},
};
use crate::{
    cluster::install::{PROBE_ACTIVE, PROBE_IDLE, Stage},
    deletion::verdict::Code,
    telemetry::metrics::count,
};

/// The API server takes a request of 3 MiB, and the review of one can reach about 8 MiB.
const BODY_LIMIT: usize = 12 << 20;
/// The most that all bodies together may take. Further ones wait.
pub const BODY_BUDGET: usize = 3 * BODY_LIMIT;
const BODY_TIME: Duration = Duration::from_secs(5);

#[derive(Debug, thiserror::Error, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
enum Rejection {
    #[error("the content type must be application/json")]
    ContentType,
    #[error("the body is larger than the limit of 12 MiB")]
    TooLarge,
    #[error("the body did not arrive whole within 5s")]
    Incomplete,
    #[error(transparent)]
    Malformed(#[from] review::Error),
}

pub fn router(server: Arc<Server>) -> Router {
    let route = |stage| {
        post(move |State(server): State<Arc<Server>>, request| async move { server.handle(stage, request).await })
    };
    Stage::BOTH
        .into_iter()
        .fold(Router::new(), |router, stage| router.route(&stage.path("{token}"), route(stage)))
        .with_state(server)
}

impl Server {
    async fn handle(&self, stage: Stage, request: Request) -> Response {
        match self.review(stage, request).await {
            Ok(body) => {
                ([(CONTENT_TYPE, axum::http::HeaderValue::from_static("application/json"))], body).into_response()
            }
            Err(rejection) => {
                count(&self.metrics.rejected, "cause", (&rejection).into());
                // It had the token, and the API server goes on without us.
                count(&self.metrics.fail_opens, "cause", "internal_error");
                let status = match rejection {
                    Rejection::ContentType => StatusCode::UNSUPPORTED_MEDIA_TYPE,
                    Rejection::TooLarge => StatusCode::PAYLOAD_TOO_LARGE,
                    Rejection::Incomplete => StatusCode::REQUEST_TIMEOUT,
                    Rejection::Malformed(_) => StatusCode::BAD_REQUEST,
                };
                (status, format!("{rejection}\n")).into_response()
            }
        }
    }

    async fn review(&self, stage: Stage, request: Request) -> Result<Vec<u8>, Rejection> {
        let start = Instant::now();
        let media_type = request.headers().get(CONTENT_TYPE).and_then(|value| value.to_str().ok()?.split(';').next());
        if !media_type.is_some_and(|media_type| media_type.trim().eq_ignore_ascii_case("application/json")) {
            return Err(Rejection::ContentType);
        }
        // The body is freed here, before any wait on the API server.
        let (uid, review) = {
            let (body, _room) = timeout(BODY_TIME, self.read(request)).await.map_err(|_| Rejection::Incomplete)??;
            review::parse(stage, &body)?
        };
        let (kind, answer) = match review {
            Review::Create { pod } => ("create", self.mutate(&pod, start).await),
            Review::Removal(removal) => {
                let verdict = self.validator.validate(&removal.subject(), self.install.is_live(Utc::now())).await;
                let refusal = verdict.refusal.map(|refusal| (refusal.code, refusal.message));
                let warnings = [verdict.warnings, verdict.cutoff_warnings].concat();
                (removal.kind(), Answer { refusal, patch: Vec::new(), warnings })
            }
            Review::Probe => {
                let message = if self.install.is_live(Utc::now()) { PROBE_ACTIVE } else { PROBE_IDLE };
                ("probe", Answer { refusal: Some((Code::Forbidden, message.into())), ..Answer::default() })
            }
        };
        self.metrics.review_seconds.get_or_create(&[("kind", kind)]).observe(start.elapsed().as_secs_f64());
        Ok(answer.encode(&uid))
    }

    async fn read(&self, request: Request) -> Result<(Vec<u8>, SemaphorePermit<'_>), Rejection> {
        let stated = request.body().size_hint().exact().map(|length| usize::try_from(length).unwrap_or(usize::MAX));
        let length = stated.unwrap_or(BODY_LIMIT);
        if length > BODY_LIMIT {
            return Err(Rejection::TooLarge);
        }
        let room = self.body_bytes.acquire_many(length as u32).await.map_err(|_| Rejection::Incomplete)?;
        let (mut body, mut chunks) = (Vec::with_capacity(stated.unwrap_or(0)), request.into_body().into_data_stream());
        while let Some(chunk) = chunks.try_next().await.map_err(|_| Rejection::Incomplete)? {
            if body.len() + chunk.len() > BODY_LIMIT {
                return Err(Rejection::TooLarge);
            }
            body.extend_from_slice(&chunk);
        }
        Ok((body, room))
    }
}
