//! `gracedelete history`: the waits that have ended, and a summary by workload.

use std::{
    collections::BTreeMap,
    io::{self, Write},
};

use anyhow::{Context, Result, bail};
use chrono::{SecondsFormat, Utc};
use serde::Serialize;
use serde_json::json;

use super::{
    columns::Columns,
    flags::{self, Output},
};
use crate::{
    cluster::{Cluster, NAME, install::Stage},
    model::{
        Time,
        history::{Entry, History},
    },
};

const ENTRY_HEADER: [&str; 8] = ["NAMESPACE", "TIME", "WORKLOAD", "POD", "REQUEST", "BY", "WAITED", "OUTCOME"];
const SUMMARY_HEADER: [&str; 6] = ["NAMESPACE", "WORKLOAD", "WAITS", "TOTAL", "LONGEST", "OUTCOMES"];

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
struct WorkloadSummary<'a> {
    namespace: &'a str,
    workload: &'a str,
    wait_count: usize,
    total_seconds: u64,
    longest_seconds: u64,
    /// The number of waits with each outcome.
    outcomes: BTreeMap<&'a str, usize>,
}

pub async fn run(cluster: &Cluster, flags: &flags::History) -> Result<()> {
    let History { mut entries, truncated_at, .. } = read_history(cluster, flags).await?;
    let namespace = (!flags.all_namespaces).then(|| flags.scope.namespace(cluster));
    let start = flags.since.map(|since| Utc::now() - since);
    entries.retain(|entry| namespace.is_none_or(|name| name == entry.namespace) && Some(entry.time) >= start);
    let (summary, truncated_at) = (summarize_entries(&entries), truncated_at.filter(|time| Some(*time) >= start));
    let mut out = io::stdout().lock();
    if flags.output == Output::Json {
        let json = json!({"items": entries, "summary": summary, "truncatedAt": truncated_at});
        return Ok(writeln!(out, "{}", serde_json::to_string_pretty(&json)?)?);
    }
    if entries.is_empty() {
        let scope = namespace.map(|name| format!(" in the namespace {name}")).unwrap_or_default();
        let period = start.map(|start| format!(" since {}", format_time(start))).unwrap_or_default();
        eprintln!("No wait has ended{scope}{period}.");
    } else {
        // As in kubectl, the namespace is shown only across namespaces.
        let first_column = usize::from(namespace.is_some());
        let rows: Vec<_> = entries.iter().map(|entry| format_entry(entry)[first_column..].to_vec()).collect();
        Columns::new(&ENTRY_HEADER[first_column..]).write(&mut out, &rows)?;
        writeln!(out)?;
        let rows: Vec<_> = summary.iter().map(|workload| format_summary(workload)[first_column..].to_vec()).collect();
        Columns::new(&SUMMARY_HEADER[first_column..]).write(&mut out, &rows)?;
    }
    if let Some(time) = truncated_at {
        eprintln!("note: the history is full; entries up to {} have been removed", format_time(time));
    }
    Ok(())
}

async fn read_history(cluster: &Cluster, flags: &flags::History) -> Result<History> {
    let namespace = match &flags.install_namespace {
        Some(namespace) => namespace.clone(),
        None => find_install_namespace(cluster).await?.unwrap_or_else(|| NAME.into()),
    };
    let config_map = format!("ConfigMap {NAME} in the namespace {namespace}");
    match cluster.read_history(&namespace).await.with_context(|| format!("cannot read {config_map}"))? {
        Some(stored) => {
            History::decode(&stored.text).with_context(|| format!("cannot read the history in {config_map}"))
        }
        None => bail!(
            "{config_map} does not exist; pass --install-namespace, or install chart 0.3.0 or later in standalone mode"
        ),
    }
}

/// The namespace of the webhook's Service. `None` if the configuration is missing, or the user may not read it.
async fn find_install_namespace(cluster: &Cluster) -> Result<Option<String>> {
    let configuration = match cluster.configuration(Stage::Validate).await {
        Err(error) if error.is_unauthorized() => None,
        result => result?,
    };
    Ok(configuration.and_then(|it| Some(it.webhooks.into_iter().next()?.client_config.service?.namespace)))
}

fn summarize_entries(entries: &[Entry]) -> Vec<WorkloadSummary<'_>> {
    let mut summaries = BTreeMap::new();
    for Entry { namespace, workload, seconds_waited, outcome, .. } in entries {
        let summary = summaries.entry((namespace, workload)).or_insert_with(|| WorkloadSummary {
            namespace,
            workload,
            ..WorkloadSummary::default()
        });
        summary.wait_count += 1;
        summary.total_seconds = summary.total_seconds.saturating_add(*seconds_waited);
        summary.longest_seconds = summary.longest_seconds.max(*seconds_waited);
        *summary.outcomes.entry(outcome).or_default() += 1;
    }
    summaries.into_values().collect()
}

fn format_time(time: Time) -> String {
    time.to_rfc3339_opts(SecondsFormat::Secs, true)
}

/// The cells under [`ENTRY_HEADER`].
fn format_entry(entry: &Entry) -> [String; 8] {
    let cause = entry.cause.as_ref().map(|cause| format!(" ({cause})")).unwrap_or_default();
    let detail = entry.detail.as_ref().map(|detail| format!(": {detail}")).unwrap_or_default();
    let (time, request, by) = (format_time(entry.time), entry.request.join(","), super::shorten_user(&entry.by));
    let (waited, outcome) = (format!("{}s", entry.seconds_waited), format!("{}{cause}{detail}", entry.outcome));
    [&entry.namespace, &time, &entry.workload, &entry.pod, &request, by, &waited, &outcome].map(String::from)
}

/// The cells under [`SUMMARY_HEADER`].
fn format_summary(summary: &WorkloadSummary) -> [String; 6] {
    let outcomes: Vec<_> = summary.outcomes.iter().map(|(outcome, count)| format!("{count} {outcome}")).collect();
    let [total, longest] = [summary.total_seconds, summary.longest_seconds].map(|seconds| format!("{seconds}s"));
    [
        summary.namespace.into(),
        summary.workload.into(),
        summary.wait_count.to_string(),
        total,
        longest,
        outcomes.join(", "),
    ]
}
