//! The manual names what the code and the chart have, and nothing else.

mod harness;

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::Path,
};

use clap::CommandFactory;
use gracedelete::cli::flags::Cli;
use serde_json::Value;

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

fn read(path: impl AsRef<Path>) -> String {
    let path = Path::new(ROOT).join(path);
    fs::read_to_string(&path).unwrap_or_else(|error| panic!("{}: {error}", path.display()))
}

/// The rows of the page's tables that have `column`. A cell is the first code span in it, or empty.
fn rows(page: &str, column: &str) -> Vec<BTreeMap<String, String>> {
    let cells = |line: &str| line.split('|').map(|cell| cell.trim().to_owned()).collect::<Vec<_>>();
    let mut rows = Vec::new();
    for table in read(page).split("\n\n").filter(|block| block.starts_with('|')) {
        let header = cells(table.lines().next().unwrap());
        for line in table.lines().skip(2).filter(|_| header.iter().any(|name| name == column)) {
            let spans = cells(line).into_iter().map(|cell| cell.split('`').nth(1).unwrap_or_default().to_owned());
            rows.push(header.iter().cloned().zip(spans).collect());
        }
    }
    rows
}

fn column(page: &str, name: &str) -> BTreeSet<String> {
    rows(page, name).into_iter().map(|row| row[name].clone()).collect()
}

#[track_caller]
fn assert_same<T: Ord + std::fmt::Debug>(documented: &BTreeSet<T>, real: &BTreeSet<T>) {
    let (missing, stale): (Vec<_>, Vec<_>) =
        (real.difference(documented).collect(), documented.difference(real).collect());
    assert!(missing.is_empty() && stale.is_empty(), "not in the docs: {missing:?}\nonly in the docs: {stale:?}");
}

#[test]
fn the_manual_has_exactly_the_flags_variables_and_defaults_of_help() {
    let cli = Cli::command();
    let arguments = cli.get_subcommands().chain([&cli]).flat_map(clap::Command::get_arguments);
    let real = arguments.filter_map(|argument| {
        let defaults: Vec<_> = argument.get_default_values().iter().map(|value| value.to_string_lossy()).collect();
        let variable = argument.get_env().unwrap_or_default().to_string_lossy().into_owned();
        Some([format!("--{}", argument.get_long()?), variable, defaults.join(",")])
    });
    let documented = ["docs/settings.md", "docs/command-line.md", "docs/plan.md"]
        .into_iter()
        .flat_map(|page| rows(page, "Flag"))
        .map(|row| ["Flag", "Variable", "Default"].map(|name| row.get(name).cloned().unwrap_or_default()));
    assert_same(&documented.collect(), &real.collect());
}

#[test]
fn settings_has_exactly_the_charts_values_and_their_defaults() {
    let rows = rows("docs/settings.md", "Value");
    let documented: BTreeMap<_, _> = rows.iter().map(|row| (row["Value"].clone(), row["Default"].as_str())).collect();
    let values: Value = serde_saphyr::from_str(&read("charts/gracedelete/values.yaml")).unwrap();
    let (mut real, mut open) = (BTreeSet::new(), vec![(String::new(), &values)]);
    while let Some((path, value)) = open.pop() {
        match (documented.get(&path), value) {
            (None, Value::Object(map)) if !map.is_empty() => {
                let below = |key| format!("{path}.{key}").trim_start_matches('.').to_owned();
                open.extend(map.iter().map(|(key, value)| (below(key), value)));
                continue;
            }
            (None, _) => {}
            // A list that is also a flag is written as the flag takes it.
            (Some(default), Value::Array(_)) if !default.starts_with('[') => {
                assert_eq!(Value::from_iter(default.split(',')), *value, "{path}");
            }
            (Some(default), _) => assert_eq!(serde_saphyr::from_str::<Value>(default).unwrap(), *value, "{path}"),
        }
        real.insert(path);
    }
    assert_same(&documented.into_keys().collect(), &real);
}

#[test]
fn settings_names_every_key() {
    let (source, page) = (read("src/model/keys.rs"), read("docs/settings.md"));
    let keys: Vec<_> =
        source.lines().filter(|line| line.starts_with("pub const") && !line.starts_with("pub const PREFIX")).collect();
    assert!(!keys.is_empty());
    for key in keys.iter().map(|line| line.split('"').nth(1).unwrap()) {
        let name = if key.ends_with('/') { "NAME" } else { "" };
        assert!(page.contains(&format!("`{key}{name}`")), "{key}");
    }
}

#[test]
fn operations_has_exactly_the_metrics_that_are_served() {
    let text = harness::metrics::all_served();
    let types = text.lines().filter_map(|line| line.strip_prefix("# TYPE ")?.split_once(' '));
    let real = types.map(|(name, kind)| format!("{name}{}", if kind == "counter" { "_total" } else { "" }));
    assert_same(&column("docs/operations.md", "Metric"), &real.collect());
}

#[test]
fn operations_has_exactly_the_charts_alerts() {
    let rules = read("charts/gracedelete/files/alerts.yaml");
    let real = rules.lines().filter_map(|line| line.trim().strip_prefix("- alert: ")).map(String::from);
    assert_same(&column("docs/operations.md", "Alert"), &real.collect());
}

#[test]
fn relative_links_resolve() {
    let anchor = |heading: &str| {
        let title = heading.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
        title.replace(|c: char| !c.is_alphanumeric() && !"-_".contains(c), "")
    };
    let pages =
        [ROOT.into(), Path::new(ROOT).join("docs")].into_iter().flat_map(|folder| fs::read_dir(folder).unwrap());
    let mut broken = Vec::new();
    for page in pages.map(|entry| entry.unwrap().path()).filter(|path| path.extension() == Some("md".as_ref())) {
        let text = read(&page);
        let links = text.split("](").skip(1).filter_map(|rest| rest.split([')', ' ']).next());
        for link in links.filter(|link| !link.contains("://")) {
            let (file, section) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { page.clone() } else { page.parent().unwrap().join(file) };
            let has_section = || read(&target).lines().any(|line| line.starts_with('#') && anchor(line) == section);
            if !target.exists() || !(section.is_empty() || has_section()) {
                broken.push(format!("{}: {link}", page.strip_prefix(ROOT).unwrap().display()));
            }
        }
    }
    assert!(broken.is_empty(), "{broken:#?}");
}
