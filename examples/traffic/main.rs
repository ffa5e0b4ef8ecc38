//! Counts the requests that each way of deleting pods drops, on the cluster in `KUBECONFIG`: on plain
//! Kubernetes, with a preStop sleep written by hand, and with the gracedelete that is installed there.
//!
//! It works in namespaces of its own, sends traffic only to its own Service or pods, and touches no node.

mod load;
mod workload;

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use chrono::TimeDelta;
use clap::Parser;
use gracedelete::config::duration;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    time::{Instant, sleep, timeout},
};

use self::{
    load::Load,
    workload::{Action, PORT, Protection, WAIT_TIMEOUT, Workload},
};

#[derive(Parser)]
struct Flags {
    /// An image with `busybox` on its PATH
    #[arg(long, default_value = "busybox:1")]
    image: String,
    /// The length of the hand-written sleep. Give it the install's drainDelay
    #[arg(long, default_value = "15s", value_parser = duration::parse)]
    sleep: TimeDelta,
    /// Send to the pods' own addresses, learning of each change this much late, and create no load balancer
    #[arg(long, value_parser = duration::parse)]
    lag: Option<TimeDelta>,
    /// An annotation for the LoadBalancer Service, as KEY=VALUE
    #[arg(long, value_parser = |text: &str| text.split_once('=').map(|(k, v)| (k.to_owned(), v.to_owned())).ok_or("write KEY=VALUE"))]
    annotation: Vec<(String, String)>,
}

#[tokio::main]
async fn main() -> Result<()> {
    let flags = Flags::parse();
    std::env::var_os("KUBECONFIG").context("set KUBECONFIG to the cluster that is to be measured")?;
    let client = kube::Client::try_default().await?;
    println!("{:34} {:>22} {:>22} {:>22}", "dropped/sent, time", "plain", "preStop sleep", "gracedelete");
    for action in Action::ALL {
        let protections = [Protection::None, Protection::Sleep, Protection::Gracedelete];
        let runs = futures::future::join_all(protections.map(async |protection| {
            let workload = Workload::create(client.clone(), protection).await?;
            let measured = tokio::select! {
                measured = measure(&workload, action, &flags) => measured,
                _ = tokio::signal::ctrl_c() => Err(anyhow::anyhow!("interrupted")),
            };
            workload.remove().await.and(measured)
        }));
        let cells = runs.await.into_iter().collect::<Result<Vec<_>>>()?;
        println!("{:34} {:>22} {:>22} {:>22}", action.name(), cells[0], cells[1], cells[2]);
    }
    Ok(())
}

async fn measure(workload: &Workload, action: Action, flags: &Flags) -> Result<String> {
    workload.start(action, flags).await?;
    let lag = flags.lag.map(|lag| lag.to_std()).transpose()?;
    let act = async {
        let start = Instant::now();
        workload.act(action).await?;
        let took = start.elapsed();
        // The last change has yet to reach the balancer.
        sleep(lag.unwrap_or(flags.sleep.to_std()?) + Duration::from_secs(1)).await;
        Ok(took)
    };
    let list_backends = async || match lag {
        Some(_) => workload.endpoints().await,
        None => workload.balancer().await,
    };
    let load = Load {
        list_backends,
        send_request,
        poll_interval: Duration::from_millis(100),
        request_interval: Duration::from_millis(20),
        max_in_flight: usize::MAX,
        lag: lag.unwrap_or_default(),
        warm_up_timeout: WAIT_TIMEOUT,
    };
    let (took, report) = load
        .run_during(act)
        .await
        .context("the measurement failed; without a load balancer, run it where pods can be reached and pass --lag")?;
    Ok(format!("{}/{}, {:.0} s", report.errors.len(), report.sent_count, took.as_secs_f64()))
}

/// Each request uses a new connection.
async fn send_request(host: String) -> Result<()> {
    let exchange = async {
        let (mut stream, mut status_line) = (TcpStream::connect((host, PORT)).await?, [0; 12]);
        stream.write_all(b"GET / HTTP/1.0\r\n\r\n").await?;
        stream.read_exact(&mut status_line).await?;
        ensure!(status_line.ends_with(b" 200"), "the status is not 200");
        Ok(())
    };
    timeout(Duration::from_secs(2), exchange).await?
}
