//! The cluster under test, with the chart installed.

use std::{
    env,
    process::{Command, Stdio},
    sync::LazyLock,
};

use anyhow::{Context, Result, ensure};
use kube::config::Kubeconfig;
use serde_json::json;

use crate::harness::{
    api::Api,
    chart::{CHART, NAMESPACE},
};

pub const DRAIN_DELAY_SECONDS: i64 = 15;
/// Longer than any timeout of a test, so a wait that ends has not ended by its deadline.
const DEADLINE: &str = "10m";

pub struct Cluster {
    pub api: Api,
    pub image: String,
    context: String,
}

/// Installs the chart on the first call.
pub fn get_cluster() -> &'static Cluster {
    static CLUSTER: LazyLock<Result<Cluster>> = LazyLock::new(|| {
        let cluster = Cluster::connect()?;
        cluster.install_chart()?;
        Ok(cluster)
    });
    CLUSTER.as_ref().unwrap_or_else(|error| panic!("{error:#}"))
}

/// Returns the standard output, or an error with all of the output if the exit code is not 0.
fn run_command(command: &mut Command) -> Result<String> {
    let output = command.stdin(Stdio::null()).output().with_context(|| format!("cannot run {command:?}"))?;
    let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    ensure!(output.status.success(), "{command:?} ended with {}:\n{stdout}{stderr}", output.status);
    Ok(stdout)
}

fn read_variable(name: &str, description: &str) -> Result<String> {
    let value = env::var(name).ok().filter(|value| !value.is_empty());
    value.with_context(|| format!("set {name} to {description}, or use tests/e2e/run.sh"))
}

impl Cluster {
    /// The context must be named explicitly, as a developer's current one may be production.
    fn connect() -> Result<Self> {
        let path = read_variable("KUBECONFIG", "the kubeconfig file of a throwaway cluster")?;
        let context = read_variable("GRACEDELETE_E2E_CONTEXT", "the context whose cluster the tests may change")?;
        let image = read_variable("GRACEDELETE_E2E_IMAGE", "the REPOSITORY:TAG of the image under test")?;
        let kubeconfig = Kubeconfig::read_from(&path).with_context(|| format!("cannot read KUBECONFIG={path}"))?;
        let current_context = kubeconfig.current_context.unwrap_or_default();
        ensure!(
            current_context == context,
            "the current context in {path} is {current_context:?}, but GRACEDELETE_E2E_CONTEXT is {context:?}"
        );
        Ok(Self { api: Api::new(&path), image, context })
    }

    fn install_chart(&self) -> Result<()> {
        let (repository, tag) =
            self.image.rsplit_once(':').with_context(|| format!("GRACEDELETE_E2E_IMAGE={} has no :TAG", self.image))?;
        let values = json!({
            "image": {"repository": repository, "tag": tag},
            "drainDelay": format!("{DRAIN_DELAY_SECONDS}s"), "deadline": DEADLINE, "logLevel": "debug",
            // Restarts the pods of an earlier run, whose image may have had the same tag.
            "podAnnotations": {"e2e.gracedelete.io/run": format!("{:x}", fastrand::u64(..))},
        });
        let values_file = tempfile::NamedTempFile::new()?;
        std::fs::write(&values_file, values.to_string())?;
        let mut helm = Command::new("helm");
        helm.args(["upgrade", "--install", "gracedelete", CHART, "--kube-context", &self.context]);
        helm.args(["--namespace", NAMESPACE, "--create-namespace", "--wait", "--values"]).arg(values_file.path());
        let describe_pods = || self.run_kubectl(NAMESPACE, &["describe", "pods"]).unwrap_or_default();
        run_command(&mut helm).map(drop).with_context(|| describe_pods() + &self.read_logs())
    }

    pub fn run_kubectl(&self, namespace: &str, args: &[&str]) -> Result<String> {
        run_command(Command::new("kubectl").args(["--context", &self.context, "--namespace", namespace]).args(args))
    }

    /// The logs of gracedelete's pods, or the reason why they cannot be read.
    pub fn read_logs(&self) -> String {
        let args = ["logs", "--selector=app.kubernetes.io/name=gracedelete", "--all-containers", "--tail=-1"];
        self.run_kubectl(NAMESPACE, &args).unwrap_or_else(|error| error.to_string())
    }
}
