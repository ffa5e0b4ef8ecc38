//! Reads the input of `plan -f`: YAML and JSON from files, directories and standard input.
//!
//! Each document is parsed once, decoded into the slim model, and dropped.

use std::{
    collections::HashSet,
    fs::File,
    io::{self, Read},
    path::{Path, PathBuf},
    sync::mpsc,
    thread,
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde_json::{Map, Value};
use serde_saphyr::{DuplicateKeyPolicy, NonFiniteFloatPolicy};
use walkdir::{DirEntry, WalkDir};

use crate::{
    cli::some_of,
    cluster::plan_input::PlanDecoder,
    plan::{
        forecast::set_replicas,
        input::{PlanInput, ResourceKind},
    },
};

/// The label that the API server gives every Namespace.
pub const NAMESPACE_NAME_LABEL: &str = "kubernetes.io/metadata.name";
/// The limit on all input together.
const MAX_INPUT_MEBIBYTES: u64 = 64;
const MAX_INPUT_BYTES: u64 = MAX_INPUT_MEBIBYTES << 20;
/// More than a file of the maximum size has, unless its aliases multiply them.
const MAX_YAML_EVENTS: usize = 32 << 20;
/// serde_json's limit. The schemas in some CustomResourceDefinitions exceed the YAML parser's default.
const MAX_DEPTH: usize = 128;
const DOCUMENT_QUEUE_LENGTH: usize = 64;
const FILE_EXTENSIONS: [&str; 3] = ["yaml", "yml", "json"];

/// Returns the objects, and notes for the user. An object without a namespace gets `default_namespace`.
pub fn read_manifests(paths: &[PathBuf], default_namespace: &str) -> Result<(PlanInput, Vec<String>)> {
    let mut reader = ManifestReader { default_namespace, ..ManifestReader::default() };
    for path in paths {
        if path == Path::new("-") {
            reader.read_stream("standard input", io::stdin())?;
            continue;
        }
        let is_visible =
            |entry: &DirEntry| entry.depth() == 0 || !entry.file_name().as_encoded_bytes().starts_with(b".");
        for entry in WalkDir::new(path).follow_links(true).sort_by_file_name().into_iter().filter_entry(is_visible) {
            let entry = entry.map_err(io::Error::from).with_context(|| format!("cannot read {}", path.display()))?;
            let has_extension =
                |known: &&str| entry.path().extension().is_some_and(|it| it.eq_ignore_ascii_case(known));
            if !entry.file_type().is_dir() && (entry.depth() == 0 || FILE_EXTENSIONS.iter().any(has_extension)) {
                let name = entry.path().display().to_string();
                reader.read_stream(&name, File::open(entry.path()).with_context(|| format!("cannot read {name}"))?)?;
            }
        }
    }
    reader.finish()
}

#[derive(Default)]
struct ManifestReader<'a> {
    default_namespace: &'a str,
    decoder: PlanDecoder,
    byte_count: u64,
    /// The objects of all kinds, skipped ones included.
    object_count: usize,
    object_ids: HashSet<String>,
    duplicate_ids: Vec<String>,
}

impl ManifestReader<'_> {
    fn read_stream(&mut self, name: &str, stream: impl Read) -> Result<()> {
        let mut bytes = Vec::new();
        let mut stream = stream.take(MAX_INPUT_BYTES - self.byte_count + 1);
        self.byte_count += stream.read_to_end(&mut bytes).with_context(|| format!("cannot read {name}"))? as u64;
        ensure!(
            self.byte_count <= MAX_INPUT_BYTES,
            "{name}: the input exceeds the limit of {MAX_INPUT_MEBIBYTES} MiB; run plan on fewer namespaces at a time"
        );
        // A byte order mark selects UTF-16, which Windows PowerShell writes.
        let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
        ensure!(!text.contains('\0'), "{name}: not text in UTF-8, or in UTF-16 with a byte order mark");
        // Parsing takes most of the time, so decoding runs beside it.
        let (sender, receiver) = mpsc::sync_channel::<Result<Value>>(DOCUMENT_QUEUE_LENGTH);
        thread::scope(|scope| {
            let decoding = scope.spawn(move || {
                receiver.into_iter().enumerate().try_for_each(|(index, document)| {
                    let added = document.and_then(|document| self.add_document(document));
                    added.with_context(|| format!("{name}: document {}", index + 1))
                })
            });
            // Sending fails once decoding has stopped at an error.
            let _ = parse_documents(&text).try_for_each(move |document| sender.send(document));
            decoding.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        })
    }

    fn add_document(&mut self, mut document: Value) -> Result<()> {
        remove_nulls(&mut document);
        match document {
            Value::Null => Ok(()),
            Value::Object(object) => self.add_object(object),
            Value::Array(items) => self.add_items(items, &[]),
            _ => bail!("expected a Kubernetes object, found a scalar; each key needs a colon and an ASCII space"),
        }
    }

    /// The items of a typed list, as the API returns it, have no type of their own and get `inherited_fields`.
    fn add_items(&mut self, items: Vec<Value>, inherited_fields: &[(&str, &str)]) -> Result<()> {
        for (index, item) in items.into_iter().enumerate() {
            let Value::Object(mut object) = item else { continue };
            for &(key, value) in inherited_fields.iter().filter(|(_, value)| !value.is_empty()) {
                object.entry(key).or_insert_with(|| value.into());
            }
            self.add_object(object).with_context(|| format!("item {}", index + 1))?;
        }
        Ok(())
    }

    fn add_object(&mut self, mut object: Map<String, Value>) -> Result<()> {
        let [api_version, kind] =
            ["apiVersion", "kind"].map(|key| get_text(&object, key).map(|it| it.trim().to_owned()));
        let (api_version, kind) = match (api_version, kind) {
            (Some(api_version), Some(kind)) => (api_version, kind),
            // A values file, a Chart.yaml or a kustomization next to the manifests.
            _ if !object.contains_key("metadata") && !object.contains_key("spec") => return Ok(()),
            (_, None) => bail!("kind is missing"),
            (None, _) => bail!("apiVersion is missing"),
        };
        self.object_count += 1;
        if let Some(item_kind) = kind.strip_suffix("List")
            && let Some(Value::Array(items)) = object.remove("items")
        {
            return self.add_items(items, &[("apiVersion", &api_version), ("kind", item_kind)]);
        }
        let Some(kind) = parse_kind(&api_version, &kind)? else { return Ok(()) };
        let name = self.complete_metadata(kind, &mut object).with_context(|| kind.to_string())?;
        let object = Value::Object(object);
        let decoded = self.decoder.add_object(kind, &object).map_err(anyhow::Error::from);
        decoded.and_then(|()| check_containers(kind, &object)).with_context(|| format!("{kind} {name}"))
    }

    /// Sets the fields that the API server would, and returns the object's name.
    fn complete_metadata(&mut self, kind: ResourceKind, object: &mut Map<String, Value>) -> Result<String> {
        let metadata = object.get_mut("metadata").and_then(Value::as_object_mut).context("metadata is missing")?;
        let generate_name = || Some(format!("{}{}", get_text(metadata, "generateName")?, self.object_count));
        let name = get_text(metadata, "name").map(String::from).or_else(generate_name);
        let name = name.context("metadata.name is missing, or is not a string")?;
        if metadata.get("namespace").is_none_or(|namespace| namespace == "") {
            metadata.insert("namespace".into(), self.default_namespace.into());
        }
        let namespace = get_text(metadata, "namespace").filter(|_| kind.is_namespaced());
        let id = namespace.map_or_else(|| format!("{kind} {name}"), |namespace| format!("{kind} {namespace}/{name}"));
        metadata.insert("name".into(), name.as_str().into());
        metadata.entry("uid").or_insert_with(|| id.as_str().into());
        self.duplicate_ids.extend(self.object_ids.replace(id));
        Ok(name)
    }

    fn finish(self) -> Result<(PlanInput, Vec<String>)> {
        // Otherwise a failed `helm template` would pass a CI job.
        ensure!(self.object_count > 0, "the input contains no Kubernetes object");
        let mut input = self.decoder.finish();
        for (name, namespace) in &mut input.snapshot.namespaces {
            let labels = namespace.labels.take().unwrap_or_default();
            let other_labels = labels.iter().filter(|(key, _)| *key != NAMESPACE_NAME_LABEL);
            namespace.labels = Some(other_labels.chain([(NAMESPACE_NAME_LABEL, &**name)]).collect());
            // A chart leaves out `replicas` where an autoscaler sets it.
            for workload in namespace.workloads.values_mut().filter(|workload| workload.replicas > 0) {
                if let Some(count) = input.min_replicas.get(&(name.clone(), workload.id.kind, workload.id.name.clone()))
                {
                    set_replicas(workload, workload.replicas.max(*count));
                }
            }
        }
        let duplicates = Some(self.duplicate_ids).filter(|ids| !ids.is_empty());
        let note = duplicates.map(|ids| format!("Defined more than once, so the last one applies: {}.", some_of(ids)));
        Ok((input, Vec::from_iter(note)))
    }
}

/// A stream of JSON values, as `jq` prints it, is not valid YAML. Any other JSON is.
fn parse_documents(text: &str) -> Box<dyn Iterator<Item = Result<Value>> + '_> {
    let is_json = text.trim_start().strip_prefix('{').is_some_and(|rest| rest.trim_start().starts_with('"'));
    if is_json && !text.contains("\n---") {
        return Box::new(serde_json::Deserializer::from_str(text).into_iter().map(|document| Ok(document?)));
    }
    let options = serde_saphyr::options! {
        budget: serde_saphyr::budget! {
            max_depth: MAX_DEPTH,
            max_events: MAX_YAML_EVENTS,
            max_nodes: MAX_YAML_EVENTS,
            max_documents: MAX_YAML_EVENTS,
            max_aliases: MAX_YAML_EVENTS,
            max_anchors: MAX_YAML_EVENTS,
            max_merge_keys: MAX_YAML_EVENTS,
            max_recorded_anchor_events: MAX_YAML_EVENTS,
            enforce_alias_anchor_ratio: false,
        },
        // kubectl keeps the last value of a repeated key, and rendered charts rely on that.
        duplicate_keys: DuplicateKeyPolicy::PassThrough,
        skip_null_documents: false,
        null_as_string: true,
        non_finite_float_policy: NonFiniteFloatPolicy::AsString,
        emit_comments: false,
        // A snippet could quote a Secret.
        with_snippet: false,
    };
    Box::new(
        serde_saphyr::iter_from_str_with_options(text, options).map(|document| document.map_err(|it| anyhow!("{it}"))),
    )
}

/// The API server reads `null` as an absent field.
fn remove_nulls(value: &mut Value) {
    match value {
        Value::Object(fields) => {
            fields.retain(|key, field| {
                // In a map of strings, it reads `null` as the empty string.
                if let ("labels" | "annotations", Value::Object(entries)) = (&**key, &mut *field) {
                    entries.values_mut().filter(|entry| entry.is_null()).for_each(|entry| *entry = "".into());
                }
                remove_nulls(field);
                !field.is_null()
            });
        }
        Value::Array(items) => items.retain_mut(|item| {
            remove_nulls(item);
            !item.is_null()
        }),
        _ => {}
    }
}

fn get_text<'a>(object: &'a Map<String, Value>, key: &str) -> Option<&'a str> {
    object.get(key)?.as_str().filter(|text| !text.is_empty())
}

/// `None` for a kind that is skipped. Any version of the kind's API group is accepted, because `helm template` without
/// a cluster often picks an old one.
fn parse_kind(api_version: &str, kind: &str) -> Result<Option<ResourceKind>> {
    fn get_group(api_version: &str) -> &str {
        api_version.split_once('/').map_or("", |(group, _)| group)
    }
    let group = Some(get_group(api_version)).filter(|group| *group != "extensions").unwrap_or("apps");
    // A mistyped workload must not be skipped as if it were a custom resource.
    match kind.parse::<ResourceKind>() {
        Ok(parsed) if get_group(parsed.get_api_version()).eq_ignore_ascii_case(group) => Ok(Some(parsed)),
        Ok(parsed) if matches!(group, "" | "apps" | "batch") => {
            bail!("the apiVersion of a {parsed} is {}, not {api_version}", parsed.get_api_version())
        }
        Err(_) if matches!(api_version, "apps/v1" | "batch/v1") && kind != "ControllerRevision" => {
            bail!("{api_version} has no kind {kind:?}")
        }
        _ => {
            ensure!(kind.chars().all(|it| it.is_ascii_alphanumeric() || it == '-'), "{kind:?} is not a valid kind");
            Ok(None)
        }
    }
}

/// A wrongly indented template, or a kustomize patch, would otherwise read as a workload without any risk.
fn check_containers(kind: ResourceKind, object: &Value) -> Result<()> {
    let template_path = match kind {
        ResourceKind::Pod => &[],
        ResourceKind::Rollout if object["spec"].get("workloadRef").is_some() => return Ok(()),
        _ if kind.has_template() => kind.get_template_path(),
        _ => return Ok(()),
    };
    let path = [template_path, &["spec", "containers"]].concat();
    let containers = path.iter().fold(object, |value, field| &value[field]);
    ensure!(containers.as_array().is_some_and(|list| !list.is_empty()), "{} is missing or empty", path.join("."));
    Ok(())
}
