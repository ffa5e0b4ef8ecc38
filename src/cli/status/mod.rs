//! `gracedelete status`: the pods whose delete or eviction is waiting.

mod row;
mod watch;

use std::{
    io::{self, Write},
    process::ExitCode,
    time::Duration,
};

use anyhow::Result;
use chrono::Utc;
use futures::future::join_all;
use kube::core::params::ListParams;
use serde_json::json;
use strum::VariantNames;
use tokio::sync::mpsc;

use self::{
    row::{HEADER, Row},
    watch::Watch,
};
use super::{
    columns::Columns,
    flags::{Output, Status},
    printable, some_of,
};
use crate::{
    cluster::{
        Cluster,
        api::Api,
        cache::Cache,
        follow::Change,
        mirror,
        objects::{Kind, Object},
    },
    model::{pod::Pod, record::Phase, snapshot::ClusterSnapshot},
};

const REFRESH_INTERVAL: Duration = Duration::from_secs(1);

pub async fn run(cluster: &Cluster, flags: &Status) -> Result<ExitCode> {
    let namespace = (!flags.all_namespaces).then(|| flags.scope.namespace(cluster));
    let (cache, readable_kinds) = load_budgets_and_nodes(cluster, namespace).await?;
    // A budget can block a drain with a pod that has not opted in.
    let needs_all_pods = flags.watch || cache.view().nodes.values().any(|node| node.draining);
    let (protected, selector) = (mirror::protected(), flags.selector.as_deref().unwrap_or_default().trim());
    let selectors = [if needs_all_pods { "" } else { &protected }, selector].into_iter().filter(|it| !it.is_empty());
    let filter = ListParams::default().labels(&selectors.collect::<Vec<_>>().join(","));
    let mut printer = Printer::new(flags, namespace.is_some());
    let (mut watch, mut rows, mut code) = (Watch::default(), Vec::new(), ExitCode::SUCCESS);
    let mut add_pod = |pod: Pod| {
        printer.reserve_columns(&pod);
        rows.extend(watch.apply_change(Change::Seen(pod), &cache.view(), Utc::now()));
    };
    // A watch needs this list too, because it reports an invalid selector or a missing right.
    if flags.pods.is_empty() {
        cluster.each_pod(namespace, &filter, &mut add_pod).await?;
    }
    for name in &flags.pods {
        let namespace = flags.scope.namespace(cluster);
        let Some(pod) = cluster.pod(namespace, name).await? else {
            eprintln!("error: pod/{name}: not found in the namespace {}", printable(namespace));
            code = ExitCode::FAILURE;
            continue;
        };
        if Row::build(&pod, &cache.view(), Utc::now()).is_none() {
            eprintln!("pod/{name} {}", describe_idle_pod(&pod));
        }
        add_pod(pod);
    }
    if flags.watch && code == ExitCode::SUCCESS {
        printer.print(&rows)?;
        let (sender, changes) = mpsc::unbounded_channel();
        let is_named = |pod: &Pod| flags.pods.is_empty() || flags.pods.iter().any(|name| **name == *pod.name);
        let forward_change = |change| match &change {
            Change::Seen(pod) | Change::Left(pod) if !is_named(pod) => {}
            _ => drop(sender.send(change)),
        };
        let cache = &cache;
        let watch_kind =
            |kind| cluster.watch_objects(kind, get_scope(kind, namespace), move |it| cache.apply(kind, it));
        let (pods, others) =
            (cluster.follow_pods(namespace, filter, forward_change), readable_kinds.into_iter().map(watch_kind));
        tokio::select! {
            _ = futures::future::join(pods, join_all(others)) => {}
            result = print_changes(watch, changes, cache, printer) => result?,
        }
    } else if flags.output == Output::Json {
        writeln!(io::stdout(), "{}", serde_json::to_string_pretty(&json!({"items": rows}))?)?;
    } else if !rows.is_empty() {
        printer.print(&rows)?;
    } else if flags.pods.is_empty() {
        let scope = namespace.map(|name| format!(" in the namespace {}", printable(name)));
        eprintln!("No recorded delete or eviction is waiting{}.", scope.unwrap_or_default());
    }
    Ok(code)
}

fn get_scope(kind: Kind, namespace: Option<&str>) -> Option<&str> {
    namespace.filter(|_| kind != Kind::Node)
}

/// Returns those that the user may list, and their kinds. A note on standard error says what cannot be shown.
async fn load_budgets_and_nodes(cluster: &Cluster, namespace: Option<&str>) -> Result<(Cache, Vec<Kind>)> {
    let (cache, mut readable_kinds) = (Cache::new(&[], |_, _| false), Vec::new());
    for kind in [Kind::Budget, Kind::Node] {
        match cluster.load(&[kind], get_scope(kind, namespace)).await {
            Ok(ClusterSnapshot { namespaces, nodes, .. }) => {
                let budgets = namespaces.into_values().flat_map(|it| it.budgets.into_values()).map(Object::Budget);
                budgets.chain(nodes.into_values().map(Object::Node)).for_each(|object| cache.put(object));
                readable_kinds.push(kind);
            }
            Err(error) if error.is_unauthorized() => {}
            Err(error) => return Err(error.into()),
        }
    }
    let snapshot = cache.view();
    let budgets = snapshot.namespaces.values().flat_map(|namespace| namespace.budgets.values());
    let mut exhausted: Vec<_> =
        budgets.filter(|it| it.is_exhausted()).map(|it| format!("{}/{}", it.namespace, it.name)).collect();
    exhausted.sort();
    drop(snapshot);
    if !readable_kinds.contains(&Kind::Budget) {
        eprintln!("note: cannot list PodDisruptionBudgets (forbidden), so pods that block a drain are not listed");
    } else if !readable_kinds.contains(&Kind::Node) && !exhausted.is_empty() {
        let names = printable(&some_of(exhausted));
        eprintln!(
            "note: cannot list nodes (forbidden); these budgets allow no disruption and would block a drain: {names}"
        );
    }
    Ok((cache, readable_kinds))
}

/// Why a pod has no row.
fn describe_idle_pod(pod: &Pod) -> &'static str {
    match (pod.terminating, pod.is_protected()) {
        (Some(_), _) => "is terminating, and gracedelete waits for nothing",
        (None, true) => "has no recorded delete or eviction",
        (None, false) => "has no recorded delete or eviction, and is not protected",
    }
}

async fn print_changes(
    mut watch: Watch,
    mut changes: mpsc::UnboundedReceiver<Change<Pod>>,
    cache: &Cache,
    mut printer: Printer,
) -> io::Result<()> {
    let mut interval = tokio::time::interval(REFRESH_INTERVAL);
    loop {
        let rows = tokio::select! {
            Some(change) = changes.recv() => watch.apply_change(change, &cache.view(), Utc::now()),
            _ = interval.tick() => watch.refresh_rows(&cache.view(), Utc::now()),
        };
        printer.print(&rows)?;
    }
}

struct Printer {
    output: Output,
    watching: bool,
    /// As in kubectl, the namespace is shown only across namespaces.
    first_column: usize,
    columns: Columns<'static>,
}

impl Printer {
    fn new(flags: &Status, one_namespace: bool) -> Self {
        let first_column = one_namespace.into();
        let columns = Columns::new(&HEADER[first_column..]);
        Self { output: flags.output, watching: flags.watch, first_column, columns }
    }

    /// A watch reserves the widths of the rows that this pod may get.
    fn reserve_columns(&mut self, pod: &Pod) {
        if self.watching {
            let phase = Phase::VARIANTS.iter().map(|name| name.len()).max().unwrap_or(0);
            let [request, by, left] = ["delete,eviction", "kube-system:statefulset-controller", "3600s"].map(str::len);
            let widths = [pod.namespace().len(), pod.name.len(), phase, request, by, left];
            self.columns.reserve(widths.into_iter().skip(self.first_column));
        }
    }

    fn print(&mut self, rows: &[Row]) -> io::Result<()> {
        let mut out = io::stdout().lock();
        if self.output == Output::Json {
            return rows.iter().try_for_each(|row| writeln!(out, "{}", serde_json::to_string(row)?));
        }
        let cells: Vec<_> = rows.iter().map(|row| row.format_cells()[self.first_column..].to_vec()).collect();
        self.columns.write(&mut out, &cells)
    }
}
