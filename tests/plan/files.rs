//! The formats that `plan -f` reads, and its errors.

use std::fs;

use serde_json::{Value, json};

use crate::{
    plan_bytes, run_plan,
    workloads::{find_entry, list_entries},
};

const SHOP: &str = include_str!("shop.yaml");

fn encode_utf16(text: &str, to_bytes: fn(u16) -> [u8; 2]) -> Vec<u8> {
    format!("\u{feff}{text}").encode_utf16().flat_map(to_bytes).collect()
}

#[track_caller]
fn assert_rejected(manifests: impl AsRef<[u8]>, expected_parts: &[&str]) {
    let run = run_plan(&["-f", "-"], manifests);
    assert_eq!((run.exit_code, &*run.stdout), (1, ""), "{}", run.stderr);
    assert!(expected_parts.iter().all(|part| run.stderr.contains(part)), "{}", run.stderr);
}

#[test]
fn every_encoding_and_layout_gives_the_same_plan() {
    let expected = plan_bytes(SHOP, &[]);
    assert_eq!(list_entries(&expected).len(), 4);
    assert_eq!(find_entry(&expected, "admin")["replicas"], 1);
    let objects: Vec<Value> = serde_saphyr::from_multiple(SHOP).unwrap();
    let join_json = |separator: &str| objects.iter().map(|it| format!("{it:#}")).collect::<Vec<_>>().join(separator);
    let list = json!({"apiVersion": "v1", "kind": "List", "items": objects});
    let crlf = SHOP.replace('\n', "\r\n");
    let nulls = "    spec:\n      volumes:\n      affinity: null\n      tolerations: [~]\n      containers:";
    let variants: [(&str, Vec<u8>); 14] = [
        ("UTF-8 with a BOM", format!("\u{feff}{SHOP}").into()),
        ("CRLF", crlf.clone().into()),
        ("UTF-16LE", encode_utf16(&crlf, u16::to_le_bytes)),
        ("UTF-16BE", encode_utf16(SHOP, u16::to_be_bytes)),
        ("a Latin-1 comment", [b"# caf\xe9\n", SHOP.as_bytes()].concat()),
        (
            "empty documents",
            format!("---\n---\n# empty\n{}\n...\n---\n", SHOP.replace("---", "---\nnull\n--- # next")).into(),
        ),
        ("nulls", SHOP.replace("    spec:\n      containers:", nulls).replace("\nspec:", "\nstatus:\nspec:").into()),
        ("a merge key", SHOP.replace("labels: *labels", "labels: {<<: *labels, tier: }").into()),
        ("a repeated key", SHOP.replace("  replicas: 6", "  replicas: 1\n  replicas: 6").into()),
        ("beta versions", SHOP.replace("policy/v1", "policy/v1beta1").replace("batch/v1", "batch/v1beta1").into()),
        ("a JSON List", format!("{list:#}").into()),
        ("a JSON List in UTF-16", encode_utf16(&list.to_string(), u16::to_le_bytes)),
        ("a JSON stream", join_json("\n").into()),
        ("JSON documents", join_json("\n---\n").into()),
    ];
    for (name, bytes) in variants {
        assert_eq!(plan_bytes(bytes, &[]), expected, "{name}");
    }
}

#[test]
fn items_of_a_typed_list_inherit_its_kind() {
    let item = json!({"metadata": {"name": "web"}, "spec": {"template": {"spec": {"containers": [{"name": "web"}]}}}});
    let list = json!({"apiVersion": "apps/v1", "kind": "DaemonSetList", "items": [item]});
    assert_eq!(find_entry(&plan_bytes(list.to_string(), &[]), "web")["kind"], "DaemonSet");
}

#[test]
fn directory_is_read_recursively_without_hidden_or_unrelated_files() {
    let directory = tempfile::tempdir().unwrap();
    let (first_part, second_part) = SHOP.split_once("---\n").unwrap();
    let knative = "apiVersion: serving.knative.dev/v1\nkind: Service\nmetadata: {name: web}\nspec: {ports: 1}";
    for (path, content) in [
        ("web.yaml", first_part),
        ("templates/rest.YML", second_part),
        ("templates/knative.yaml", knative),
        ("Chart.yaml", "apiVersion: v2\nname: shop"),
        ("README.md", "not: [yaml"),
        (".git/config.yaml", "not: [yaml"),
    ] {
        let path = directory.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, content).unwrap();
    }
    let args = ["-f", directory.path().to_str().unwrap()];
    assert_eq!(run_plan(&args, "").stdout, run_plan(&["-f", "-"], SHOP).stdout);

    fs::write(directory.path().join("templates/broken.yaml"), "a: 1\n---\nb: [").unwrap();
    let stderr = run_plan(&args, "").stderr;
    assert!(stderr.contains("templates/broken.yaml: document 2: ") && stderr.contains("line 3"), "{stderr}");
}

#[test]
fn missing_namespace_comes_from_the_flag_and_selectors_stay_inside_a_namespace() {
    let manifests = SHOP.replace("kind: Service\nmetadata:", "kind: Service\nmetadata:\n  namespace: shop");
    for (args, namespace, shutdown) in [(&[][..], "default", "none"), (&["-n", "shop"], "shop", "delay")] {
        let plan = plan_bytes(&manifests, args);
        let search = find_entry(&plan, "search");
        assert_eq!((&search["namespace"], &search["gets"]["id"]), (&json!(namespace), &json!(shutdown)));
    }
    assert_eq!(find_entry(&plan_bytes(SHOP, &["-n", "kube-system"]), "web")["excluded"], true);
}

#[test]
fn last_of_two_definitions_applies_with_a_note() {
    let plan = plan_bytes(format!("{SHOP}---\n{}", SHOP.replace("replicas: 6", "replicas: 9")), &[]);
    assert_eq!((list_entries(&plan).len(), &find_entry(&plan, "web")["replicas"]), (4, &json!(9)));
    assert!(plan["notes"][0].as_str().unwrap().contains("Deployment default/web"), "{}", plan["notes"]);
}

#[test]
fn error_names_the_document_the_object_and_the_field() {
    let quoted_replicas = SHOP.replace("replicas: 3", "replicas: three");
    assert_rejected(quoted_replicas, &["standard input: document 6: StatefulSet search: spec.replicas: invalid type"]);
    let numeric_label = SHOP.replace("labels: {app: admin}", "labels: {version: 1.4}");
    assert_rejected(numeric_label, &["document 4: Deployment admin: spec.template.metadata.labels.version"]);
    let misspelt_key = SHOP.replace("jobTemplate", "template");
    assert_rejected(misspelt_key, &["document 8: CronJob invoices: spec.jobTemplate.spec.template.spec.containers"]);
    assert_rejected(SHOP.replace("kind: StatefulSet", "Kind: StatefulSet"), &["document 6: kind is missing"]);
    assert_rejected(SHOP.replace("kind: CronJob", "kind: CornJob"), &["document 8: batch/v1 has no kind \"CornJob\""]);
    assert_rejected(SHOP.replace("apps/v1", "v1"), &["document 1: the apiVersion of a Deployment is apps/v1, not v1"]);
    assert_rejected(SHOP.replace("kind: Service", "kind: Service."), &["document 2: \"Service.\" is not a valid kind"]);
    let list =
        r#"{"apiVersion": "v1", "kind": "List", "items": [{"apiVersion": "v1", "kind": "Pod", "metadata": {}}]}"#;
    assert_rejected(list, &["document 1: item 1: Pod: metadata.name is missing"]);
    assert_rejected(&encode_utf16(SHOP, u16::to_le_bytes)[2..], &["UTF-16 with a byte order mark"]);
    assert!(run_plan(&["-f", "absent.yaml"], "").stderr.contains("cannot read absent.yaml"));
}

#[test]
fn input_without_objects_is_an_error() {
    for manifests in ["", "---\n# nothing\n", "Error: chart not found\n"] {
        assert_rejected(manifests, &["no Kubernetes object"]);
    }
}

#[test]
fn input_over_the_size_limit_is_rejected_before_it_is_parsed() {
    assert_rejected(vec![b'['; (64 << 20) + 1], &["standard input", "64 MiB"]);
}

#[test]
fn deep_nesting_is_an_error_and_not_a_stack_overflow() {
    assert_rejected(format!("a: {}", "[".repeat(10_000)), &["document 1"]);
    let schema = format!("a: {}{}", "[".repeat(100), "]".repeat(100));
    assert_eq!(plan_bytes(format!("{SHOP}---\n{schema}"), &[]), plan_bytes(SHOP, &[]));
}

#[test]
fn name_from_a_manifest_stays_one_shell_word_and_prints_no_control_characters() {
    let stdout = run_plan(&["-f", "-"], SHOP.replace("name: invoices\nspec", "name: \"it's; \\e[2J\"\nspec")).stdout;
    assert!(stdout.contains(r"kubectl patch -n default 'cronjob/it'\''s;  [2J' --type=merge"), "{stdout}");
}
