//! A plan as text: the settings, a table with its glossary, each risk with its fix, and a summary.

use std::{
    collections::BTreeSet,
    io::{self, Write},
};

use super::{
    Report,
    entry::{Entry, Rollout},
    glossary::{self, Term},
    risk_message::quote_word,
};
use crate::{
    cli::{columns::Columns, count, printable, settings::Source},
    model::keys,
};

pub fn write_report(report: &Report, output: &mut impl Write) -> io::Result<()> {
    let source = match &report.settings.source {
        Source::Installed { namespace } => format!("those installed in the namespace {namespace}"),
        Source::Defaults { why } => format!("the defaults, as {why}"),
    };
    writeln!(output, "Settings: {}\n  {}", printable(&source), report.settings.describe_values())?;
    report.notes.iter().try_for_each(|note| writeln!(output, "{}", printable(note)))?;
    if report.items.is_empty() {
        let scope = match (report.node, report.namespace) {
            (Some(node), _) => format!(" with a pod on {node}"),
            (None, Some(namespace)) => format!(" in the namespace {}", printable(namespace)),
            (None, None) => String::new(),
        };
        return writeln!(output, "\nThere is no workload{scope}.");
    }
    writeln!(output)?;
    write_table(report, output)?;
    write_glossary(report, output)?;
    for entry in report.items.iter().filter(|entry| !entry.risks.is_empty()) {
        let suffix = if report.namespace.is_none() { format!(" in {}", entry.namespace) } else { String::new() };
        writeln!(output, "\n{}", printable(&(format_workload(entry) + &suffix)))?;
        for risk in &entry.risks {
            writeln!(output, "  {}: {}\n    fix: {}", risk.id, printable(&risk.message), printable(&risk.fix))?;
            risk.patch.iter().try_for_each(|patch| writeln!(output, "    {}", printable(&patch.command)))?;
        }
    }
    writeln!(output, "\n{}", format_summary(report))?;
    write_opt_in_hint(report, output)
}

fn write_table(report: &Report, output: &mut impl Write) -> io::Result<()> {
    let count_header = if report.is_from_files { "REPLICAS" } else { "PODS" };
    let header: &[&str] = match report.node {
        Some(_) => &["NAMESPACE", "WORKLOAD", "ON NODE", "DRAIN", "TIME", "REASON"],
        None => &["NAMESPACE", "WORKLOAD", count_header, "SHUTDOWN", "ALSO GAINS", "ROLLOUT", "RISKS"],
    };
    let first_column = usize::from(report.namespace.is_some());
    let build_row = |entry: &Entry| -> Vec<String> {
        let cells = match &entry.drain {
            Some(drain) => vec![
                format!("{} of {}", drain.pods, entry.pods),
                drain.summary.id.into(),
                drain.duration.filter(|it| it.max_seconds > 0).map(|it| it.to_string()).unwrap_or_default(),
                drain.summary.message.clone(),
            ],
            None => vec![
                match (entry.replicas, report.is_from_files) {
                    (replicas, true) => replicas.map(|replicas| replicas.to_string()).unwrap_or_default(),
                    (Some(replicas), false) => format!("{}/{replicas}", entry.pods),
                    (None, false) => entry.pods.to_string(),
                },
                entry.gets.summary.message.clone(),
                entry.gains.iter().map(|gain| &*gain.message).collect::<Vec<_>>().join(", "),
                format_rollout(&entry.rollout),
                Vec::from_iter(entry.risks.iter().map(|risk| risk.id).collect::<BTreeSet<_>>()).join(", "),
            ],
        };
        [entry.namespace.clone(), format_workload(entry)].into_iter().chain(cells).skip(first_column).collect()
    };
    Columns::new(&header[first_column..]).write(output, &report.items.iter().map(build_row).collect::<Vec<_>>())
}

/// Explains the terms that the table uses, and no others.
fn write_glossary(report: &Report, output: &mut impl Write) -> io::Result<()> {
    let mut terms = BTreeSet::<Term>::new();
    for entry in &report.items {
        match &entry.drain {
            Some(drain) => terms.extend(drain.summary.term),
            None => terms.extend(entry.gains.iter().chain([&entry.gets.summary]).filter_map(|item| item.term)),
        }
    }
    let column = if report.node.is_some() { glossary::TIME } else { glossary::ROLLOUT };
    let width = terms.iter().chain([&column]).map(|term| term.text.len()).max().unwrap_or(0);
    writeln!(output)?;
    terms.iter().chain([&column]).try_for_each(|term| writeln!(output, "  {:width$}   {}", term.text, term.explanation))
}

fn format_summary(report: &Report) -> String {
    let workloads = count(report.items.len(), "workload");
    let Some(node) = report.node else {
        return format!("{workloads}, {} at risk.", report.items.iter().filter(|entry| entry.is_at_risk()).count());
    };
    let [blocking_count, down_count] = [glossary::BLOCKS, glossary::DOWN].map(|term| {
        report.items.iter().filter_map(|entry| entry.drain.as_ref()).filter(|it| it.summary.id == term.text).count()
    });
    let duration = match report.drain {
        Some(duration) => format!("takes about {}s, and up to {}s", duration.seconds, duration.max_seconds),
        None => "does not end".into(),
    };
    format!(
        "{workloads} on {node}: {blocking_count} blocking the drain, {down_count} going down. The drain {duration}."
    )
}

fn write_opt_in_hint(report: &Report, output: &mut impl Write) -> io::Result<()> {
    let pending: Vec<_> = report.items.iter().filter(|entry| !entry.opted_in && !entry.excluded).collect();
    let namespaces: BTreeSet<_> = pending.iter().map(|entry| &*entry.namespace).collect();
    let name = match Vec::from_iter(namespaces)[..] {
        [] => return Ok(()),
        [name] => printable(&quote_word(name)),
        _ => "NAME".into(),
    };
    let label_command = format!("kubectl label namespace {name} {}=true", keys::ENABLED);
    if report.is_from_files {
        return writeln!(output, "This plan assumes the opt-in: {label_command}");
    }
    writeln!(output, "Not opted in yet: {}. This plan applies after", count(pending.len(), "workload"))?;
    writeln!(output, "  {label_command}")?;
    writeln!(output, "Running pods then get holds and replace first at once, and the rest with their next rollout.")
}

fn format_workload(entry: &Entry) -> String {
    format!("{}/{}", entry.kind.to_lowercase(), entry.name)
}

fn format_rollout(rollout: &Rollout) -> String {
    let unit = if rollout.per_batch && rollout.added.max_seconds > 0 { " per batch" } else { "" };
    format!("+{}{unit}", rollout.added)
}
