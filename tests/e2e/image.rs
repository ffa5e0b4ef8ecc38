//! The image's one file as the command line.

use serde_json::json;

use crate::{harness::app::merged, workload::Workload};

/// A static glibc that follows `/etc/nsswitch.conf` loads the host's NSS modules and crashes in them.
/// This one would end each lookup before `/etc/hosts` is read.
const NSSWITCH: &str = "hosts: mdns4_minimal [UNAVAIL=return] files\n";
const API_HOST: &str = "kubernetes.default.svc";
const CREDENTIALS: &str = "/var/run/secrets/kubernetes.io/serviceaccount";

#[test]
fn command_line_resolves_api_server_without_nss_modules() {
    let workload = Workload::create_namespace(false);
    let (api, namespace) = (&workload.cluster.api, &workload.namespace);
    let kubeconfig = json!({
        "current-context": "pod", "contexts": [{"name": "pod", "context": {"cluster": "pod", "user": "pod"}}],
        "clusters": [{"name": "pod", "cluster": {
            "server": format!("https://{API_HOST}"), "certificate-authority": format!("{CREDENTIALS}/ca.crt"),
        }}],
        "users": [{"name": "pod", "user": {"tokenFile": format!("{CREDENTIALS}/token")}}],
    });
    let create_object = |api_version: &str, kind: &str, fields| {
        let header =
            json!({"apiVersion": api_version, "kind": kind, "metadata": {"name": "cli", "namespace": namespace}});
        api.apply(&merged(header, fields))
    };
    create_object(
        "v1",
        "ConfigMap",
        json!({"data": {"nsswitch.conf": NSSWITCH, "kubeconfig": kubeconfig.to_string()}}),
    );
    create_object("v1", "ServiceAccount", json!({}));
    let role = json!({"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": "cluster-admin"});
    let subject = json!({"kind": "ServiceAccount", "name": "cli", "namespace": namespace});
    create_object("rbac.authorization.k8s.io/v1", "RoleBinding", json!({"roleRef": role, "subjects": [subject]}));
    let mounts = ["nsswitch.conf", "kubeconfig"]
        .map(|file| json!({"name": "files", "subPath": file, "mountPath": format!("/etc/{file}")}));
    let container = json!({
        "name": "cli", "image": workload.cluster.image, "args": ["status", "--namespace", namespace],
        "env": [{"name": "KUBECONFIG", "value": "/etc/kubeconfig"}], "volumeMounts": mounts,
        "terminationMessagePolicy": "FallbackToLogsOnError",
    });
    let api_address = &api.get("/api/v1/namespaces/default/services/kubernetes").ok()["spec"]["clusterIP"];
    let spec = json!({
        "containers": [container], "restartPolicy": "Never", "serviceAccountName": "cli",
        "hostAliases": [{"ip": api_address, "hostnames": [API_HOST]}],
        "volumes": [{"name": "files", "configMap": {"name": "cli"}}],
    });

    let pod = create_object("v1", "Pod", json!({"spec": spec}));

    workload.wait_for_clean_exit(&pod, "cli");
}
