//! `gracedelete plan`: what the rules would do to each workload. It only reads.

mod entry;
mod flags;
mod glossary;
mod manifests;
pub(super) mod risk_message;
mod table;

use std::{
    io::{self, BufWriter, Write},
    process::ExitCode,
};

use anyhow::{Result, bail};
use chrono::Utc;
use serde::Serialize;
use serde_json::json;

pub use self::flags::Flags;
use self::{entry::Entry, flags::SettingOverrides};
use super::{
    flags::{Mode, Output},
    settings::InstalledSettings,
};
use crate::{
    cluster::{
        self, Cluster, NAME,
        install::Stage,
        objects::{Kind, Object},
        plan_input::OPTIONAL_KINDS,
    },
    model::{labels::Selector, node::Node},
    plan::{
        forecast::visit_workloads,
        input::{PlanInput, ResourceKind},
    },
};

/// The namespaces that the chart exempts by default.
const DEFAULT_EXEMPT_NAMESPACES: [&str; 2] = ["kube-system", NAME];
/// The exit code of `--fail-on-risk`. An error has 1, and a wrong command line 2.
const RISK_EXIT_CODE: u8 = 3;

/// Its fields are those of `-o json`.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Report<'a> {
    settings: InstalledSettings,
    node: Option<&'a str>,
    /// How long the drain takes, unless it is blocked.
    #[serde(skip_serializing_if = "Option::is_none")]
    drain: Option<entry::Seconds>,
    notes: Vec<String>,
    items: Vec<Entry>,
    /// The only namespace that was read.
    #[serde(skip)]
    namespace: Option<&'a str>,
    #[serde(skip)]
    is_from_files: bool,
}

/// `connect` is not called for manifests.
pub async fn run(connect: impl AsyncFnOnce() -> Result<Cluster>, flags: &Flags) -> Result<ExitCode> {
    if flags.filenames.is_empty() {
        let cluster = connect().await?;
        let (input, report) = read_cluster(&cluster, flags).await?;
        return print_plan(&input, report, flags);
    }
    let default_namespace = flags.scope.namespace.as_deref().unwrap_or("default");
    let (mut input, notes) = manifests::read_manifests(&flags.filenames, default_namespace)?;
    input.snapshot.scope = build_default_scope();
    let settings = InstalledSettings::assume_defaults("-f reads no cluster");
    let report =
        Report { settings, node: None, drain: None, notes, items: Vec::new(), namespace: None, is_from_files: true };
    print_plan(&input, report, flags)
}

fn print_plan(input: &PlanInput, mut report: Report, flags: &Flags) -> Result<ExitCode> {
    flags.overrides.apply(&mut report.settings.policy);
    if flags.overrides != SettingOverrides::default() {
        report.notes.insert(0, "Flags override some of these settings.".into());
    }
    visit_workloads(input, &report.settings.policy, Utc::now(), |group, context| {
        report.items.extend(Entry::build(group, context, flags));
    });
    report.items.sort_by(|first, second| first.get_outcome().cmp(&second.get_outcome()));
    report.drain = report.node.and_then(|_| entry::compute_drain_seconds(&report.items));

    let mut output = BufWriter::new(io::stdout().lock());
    let written = match flags.output {
        Output::Json => {
            serde_json::to_writer_pretty(&mut output, &report).map_err(io::Error::from).and_then(|()| writeln!(output))
        }
        Output::Table => table::write_report(&report, &mut output),
    };
    let written = written.and_then(|()| output.flush());
    // A closed pipe counts as success, so it must not hide a risk.
    if flags.fail_on_risk && report.items.iter().any(Entry::is_at_risk) {
        return Ok(RISK_EXIT_CODE.into());
    }
    written?;
    Ok(ExitCode::SUCCESS)
}

async fn read_cluster<'a>(cluster: &'a Cluster, flags: &'a Flags) -> Result<(PlanInput, Report<'a>)> {
    let is_cluster_wide = flags.all_namespaces || flags.node.is_some() && flags.scope.namespace.is_none();
    let namespace = (!is_cluster_wide).then(|| flags.scope.namespace(cluster));
    let configuration = ignore_forbidden(cluster.configuration(Stage::Validate).await)?.flatten();
    let service = configuration.iter().flat_map(|it| &it.webhooks).find_map(|hook| hook.client_config.service.as_ref());
    let settings = InstalledSettings::read(cluster, service.map(|service| &*service.namespace)).await?;

    let optional_kinds: Vec<_> =
        OPTIONAL_KINDS.into_iter().chain(flags.node.as_ref().map(|_| ResourceKind::Node)).collect();
    let (mut input, forbidden_kinds) = cluster.load_plan_input(namespace, &optional_kinds).await?;
    input.snapshot.scope = configuration.and_then(|it| it.scope()).or_else(build_default_scope);
    if let Some(name) = namespace
        && input.snapshot.namespace(name).labels.is_none()
        && !forbidden_kinds.contains(&ResourceKind::Namespace)
    {
        bail!("there is no namespace named {name}");
    }

    let mut notes = Vec::new();
    if settings.mode == Mode::Kusionstack {
        notes.push("The install is in KusionStack mode. This plan shows what standalone mode would do.".to_owned());
    }
    if !forbidden_kinds.is_empty() {
        let plurals: Vec<_> = forbidden_kinds.iter().map(|kind| format!("{kind}s")).collect();
        notes.push(format!("Cannot read {} (forbidden); assuming that there are none.", plurals.join(", ")));
    }
    if let Some(name) = &flags.node {
        let node = match ignore_forbidden(cluster.object(Kind::Node, name).await)? {
            Some(Some(Object::Node(node))) => node,
            Some(_) => bail!("there is no node named {name}"),
            None => {
                notes.push(format!("Cannot read node {name} (forbidden); assuming that it has no interruption taint."));
                Node { name: name.as_str().into(), ..Node::default() }
            }
        };
        notes.extend(
            node.interrupted
                .then(|| format!("{name} has an interruption taint, so no hold or replacement is awaited.")),
        );
        notes.extend(namespace.map(|name| format!("Only the pods in the namespace {name} are included.")));
        input.snapshot.nodes.insert(node.name.clone(), Node { draining: true, ..node });
    }
    let node = flags.node.as_deref();
    Ok((input, Report { settings, node, drain: None, notes, items: Vec::new(), namespace, is_from_files: false }))
}

fn build_default_scope() -> Option<Selector> {
    let values = DEFAULT_EXEMPT_NAMESPACES;
    let expression = json!({"key": manifests::NAMESPACE_NAME_LABEL, "operator": "NotIn", "values": values});
    Selector::new(serde_json::from_value(json!({"matchExpressions": [expression]})).ok()?)
}

/// `None` if the user lacks the permission.
fn ignore_forbidden<T>(result: cluster::Result<T>) -> cluster::Result<Option<T>> {
    match result {
        Err(error) if error.is_unauthorized() => Ok(None),
        other => other.map(Some),
    }
}
