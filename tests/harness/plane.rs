//! etcd, kube-apiserver and kube-controller-manager.

use chrono::{DateTime, Utc};
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::{
    api::{Api, text},
    process::{Process, Scratch, free_port},
    tools, wait_until,
};

const CONTROLLERS: &str = "deployment,replicaset,replicationcontroller,statefulset,daemonset,job,disruption,garbagecollector,\
    namespace,serviceaccount,endpointslice,taint-eviction-controller";

/// A delete or an eviction that succeeded, as the audit log has it.
#[derive(Debug)]
pub struct Removal {
    pub user: String,
    pub is_eviction: bool,
    pub received_at: DateTime<Utc>,
}

pub struct Plane {
    pub api: Api,
    pub url: String,
    /// A kubeconfig file of an administrator.
    pub kubeconfig: String,
    server: Mutex<Option<Process>>,
    server_args: String,
    others: Vec<Process>,
    pub scratch: Scratch,
}

fn start(scratch: &Scratch, program: &str, args: &str) -> Process {
    let args: Vec<_> =
        args.split_whitespace().map(|arg| arg.replace("$DIR", &scratch.path.display().to_string())).collect();
    Process::start(&tools::path(program), &args, &[], &scratch.path.join(format!("{program}.log")))
}

impl Plane {
    /// With `shared_user`, all of Kubernetes' controllers call as `system:kube-controller-manager`.
    pub fn start(shared_user: bool) -> Self {
        let (scratch, [store, peer, port]) = (Scratch::new(), [(); 3].map(|()| free_port()));
        let serving = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
        scratch.write("server.crt", serving.cert.pem());
        scratch.write("server.key", serving.signing_key.serialize_pem());
        let [admin, manager] = [(); 2].map(|()| format!("{:032x}", fastrand::u128(..)));
        scratch.write(
            "tokens.csv",
            format!("{admin},admin,1,system:masters\n{manager},system:kube-controller-manager,2,system:masters\n"),
        );
        let removals = [
            json!({"resources": ["pods"], "verbs": "delete"}),
            json!({"resources": ["pods/eviction"], "verbs": "create"}),
        ];
        let rules = removals.map(
            |it| json!({"level": "Request", "verbs": [it["verbs"]], "resources": [{"resources": it["resources"]}]}),
        );
        let audit = json!({"apiVersion": "audit.k8s.io/v1", "kind": "Policy", "omitStages": ["RequestReceived"], "rules": rules});
        scratch.write("audit.json", audit.to_string());
        let url = format!("https://127.0.0.1:{port}");

        let etcd = format!(
            "--data-dir=$DIR/etcd --unsafe-no-fsync --listen-peer-urls=http://127.0.0.1:{peer}
             --listen-client-urls=http://127.0.0.1:{store} --advertise-client-urls=http://127.0.0.1:{store}"
        );
        let server_args = format!(
            "--etcd-servers=http://127.0.0.1:{store} --bind-address=127.0.0.1 --secure-port={port}
             --advertise-address=127.0.0.1 --endpoint-reconciler-type=none --service-cluster-ip-range=10.0.0.0/16
             --tls-cert-file=$DIR/server.crt --tls-private-key-file=$DIR/server.key --token-auth-file=$DIR/tokens.csv
             --authorization-mode=RBAC --service-account-issuer=https://kubernetes.default.svc
             --service-account-key-file=$DIR/server.crt --service-account-signing-key-file=$DIR/server.key
             --audit-policy-file=$DIR/audit.json --audit-log-path=$DIR/audit.log
             --enable-admission-plugins=OwnerReferencesPermissionEnforcement --disable-admission-plugins=TaintNodesByCondition"
        );
        let others = vec![start(&scratch, "etcd", &etcd)];
        let kubeconfig = kubeconfig(&scratch, "admin", &url, &admin);
        let mut plane = Self {
            api: Api::new(&kubeconfig),
            url,
            kubeconfig,
            server: Mutex::default(),
            server_args,
            others,
            scratch,
        };
        plane.start_server();

        let manager = self::kubeconfig(&plane.scratch, "manager", &plane.url, &manager);
        let args = format!(
            "--kubeconfig={manager} --leader-elect=false --secure-port=0 --controllers={CONTROLLERS}
             --use-service-account-credentials={} --kube-api-qps=300 --kube-api-burst=500",
            !shared_user
        );
        plane.others.push(start(&plane.scratch, "kube-controller-manager", &args));
        plane
    }

    /// Starts the real scheduler, for pods whose `schedulerName` is `real`.
    pub fn start_scheduler(&self) -> Process {
        let config = json!({
            "apiVersion": "kubescheduler.config.k8s.io/v1", "kind": "KubeSchedulerConfiguration",
            "clientConnection": {"kubeconfig": self.kubeconfig}, "leaderElection": {"leaderElect": false},
            "profiles": [{"schedulerName": "real"}],
        });
        let config = self.scratch.write("scheduler.json", config.to_string());
        start(&self.scratch, "kube-scheduler", &format!("--config={config} --secure-port=0"))
    }

    /// The removals of pods in `namespace`, without dry runs and the kubelets' final deletes.
    pub fn list_removals(&self, namespace: &str) -> Vec<Removal> {
        let log = self.log("audit");
        let lines = log.lines().filter(|line| line.contains(namespace) && !line.contains("dryRun"));
        let entries = lines.filter_map(|line| serde_json::from_str::<Value>(line).ok());
        let accepted = entries.filter(|entry| entry["responseStatus"]["code"].as_u64().is_some_and(|code| code < 300));
        let removals = accepted.map(|entry| Removal {
            user: entry["impersonatedUser"]["username"].as_str().unwrap_or(text(&entry["user"]["username"])).into(),
            is_eviction: entry["objectRef"]["subresource"] == "eviction",
            received_at: text(&entry["requestReceivedTimestamp"]).parse().unwrap(),
        });
        removals.filter(|removal| !removal.user.starts_with("system:node:")).collect()
    }

    /// Waits for the first of [`Plane::list_removals`].
    #[track_caller]
    pub fn wait_for_removal(&self, namespace: &str) -> Removal {
        wait_until("the audit log has a removal", || !self.list_removals(namespace).is_empty());
        self.list_removals(namespace).remove(0)
    }

    pub fn stop_server(&self) {
        self.server.lock().take();
    }

    pub fn start_server(&self) {
        let mut server = start(&self.scratch, "kube-apiserver", &self.server_args);
        wait_until("the API server is ready", || {
            assert!(server.exit_code().is_none(), "kube-apiserver ended:\n{}", self.log("kube-apiserver"));
            self.api.get("/readyz").code == 200
        });
        *self.server.lock() = Some(server);
    }

    pub fn log(&self, name: &str) -> String {
        std::fs::read_to_string(self.scratch.path.join(format!("{name}.log"))).unwrap_or_default()
    }
}

/// Writes a kubeconfig, and returns its path.
pub fn kubeconfig(scratch: &Scratch, name: &str, url: &str, token: &str) -> String {
    let config = json!({
        "apiVersion": "v1", "kind": "Config", "current-context": "test",
        "clusters": [{"name": "test", "cluster": {"server": url, "certificate-authority": scratch.path.join("server.crt")}}],
        "users": [{"name": "test", "user": {"token": (!token.is_empty()).then_some(token)}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
    });
    scratch.write(&format!("{name}.kubeconfig"), config.to_string())
}
