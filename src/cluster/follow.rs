//! Lists a collection and then watches it, for ever.
//!
//! kube-runtime's watcher reads each page whole, and does not say when a broken watch is whole again.
//! The memory limit and the Lease depend on exactly those.

use std::{pin::pin, time::Duration};

use backon::{BackoffBuilder, ExponentialBuilder};
use futures::{AsyncBufReadExt, StreamExt};
use kube::core::{
    Request, Status,
    params::{ListParams, WatchParams},
};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::value::RawValue;
use tokio::time::{sleep, timeout};

use super::{CALL_DEADLINE, Cluster, Error, Result, within};

const BACKOFF: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(250))
    .with_max_delay(Duration::from_secs(4))
    .with_jitter()
    .without_max_times();
/// A watch that hangs is noticed when it fails to end on time, so those that protection rests on are short.
pub(super) const SHORT: Duration = Duration::from_secs(20);
pub(super) const LONG: Duration = Duration::from_secs(120);

pub enum Change<T> {
    /// A list begins. Whatever it does not name is gone.
    Listing,
    Seen(T),
    Listed,
    /// It was deleted, or it no longer matches the selector.
    Left(T),
    /// Whether changes now arrive as they happen.
    Current(bool),
}

/// What to follow, and how to read one item of it.
pub(super) struct Source<R> {
    pub collection: Request,
    pub filter: ListParams,
    pub watch_for: Duration,
    pub read: R,
}

#[derive(Deserialize)]
struct Event<'a> {
    r#type: &'a str,
    #[serde(borrow)]
    object: &'a RawValue,
}

#[derive(Deserialize)]
struct Versioned {
    metadata: Version,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Version {
    resource_version: String,
}

impl Cluster {
    pub(super) async fn follow<T, R>(&self, source: Source<R>, mut on: impl FnMut(Change<T>))
    where
        R: Fn(&str) -> serde_json::Result<T>,
    {
        let (mut version, mut backoff, path) = (String::new(), None, &source.collection.url_path);
        // One odd object, such as a custom resource with a wrong type in it, must not hide all others.
        let read =
            |json: &str| (source.read)(json).inspect_err(|_| tracing::warn!(path, "skipped an unreadable object")).ok();
        loop {
            let round = async {
                if version.is_empty() {
                    on(Change::Listing);
                    let each = |json: &str| {
                        read(json).into_iter().for_each(|item| on(Change::Seen(item)));
                        Ok(())
                    };
                    version = self.list(&source.collection, &source.filter, each).await?;
                    on(Change::Listed);
                }
                let watch = self.watch(&source, &mut version, &read, &mut on);
                timeout(source.watch_for + CALL_DEADLINE, watch).await.map_err(|_| Error::Timeout)?
            };
            let least = sleep(Duration::from_millis(250));
            let Err(error) = round.await else {
                backoff = None;
                least.await;
                continue;
            };
            on(Change::Current(false));
            if error.code() == Some(410) {
                version.clear();
            } else if backoff.is_none() {
                tracing::warn!(path, error = error.to_string(), "a watch broke and is being retried");
            }
            sleep(backoff.get_or_insert_with(|| BACKOFF.build()).next().unwrap_or_default()).await;
        }
    }

    async fn watch<T, R>(
        &self,
        source: &Source<R>,
        version: &mut String,
        read: &impl Fn(&str) -> Option<T>,
        on: &mut impl FnMut(Change<T>),
    ) -> Result<()> {
        let params = WatchParams {
            label_selector: source.filter.label_selector.clone(),
            field_selector: source.filter.field_selector.clone(),
            timeout: Some(source.watch_for.as_secs() as u32),
            ..Default::default()
        };
        let request = source.collection.watch(&params, version).map_err(kube::Error::BuildRequest)?;
        let mut lines = pin!(within(self.client.request_stream(request)).await?.lines());
        on(Change::Current(true));
        while let Some(line) = lines.next().await {
            let line = line.map_err(kube::Error::ReadEvents)?;
            let Event { r#type, object } = serde_json::from_str(&line)?;
            let change = match r#type {
                // Whatever it says, the stream cannot be resumed from here.
                "ERROR" => {
                    version.clear();
                    return Err(Error::Api(serde_json::from_str::<Box<Status>>(object.get())?));
                }
                "BOOKMARK" => None,
                "DELETED" => read(object.get()).map(Change::Left),
                _ => read(object.get()).map(Change::Seen),
            };
            *version = serde_json::from_str::<Versioned>(object.get())?.metadata.resource_version;
            change.into_iter().for_each(&mut *on);
        }
        Ok(())
    }

    /// Reports one named object whenever it changes, and `None` while it does not exist.
    pub(super) async fn follow_one<T: DeserializeOwned>(
        &self,
        collection: Request,
        name: &str,
        mut on: impl FnMut(Option<T>),
        mut on_connection: impl FnMut(bool),
    ) {
        let mut listed = false;
        let filter = ListParams::default().fields(&format!("metadata.name={name}"));
        let relay = |change| match change {
            Change::Listing => listed = false,
            Change::Seen(item) => {
                listed = true;
                on(Some(item));
            }
            Change::Listed if !listed => on(None),
            Change::Left(_) => on(None),
            Change::Current(is_connected) => on_connection(is_connected),
            Change::Listed => {}
        };
        let read = |json: &str| serde_json::from_str(json);
        self.follow(Source { collection, filter, watch_for: SHORT, read }, relay).await;
    }
}
