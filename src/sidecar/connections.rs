//! Counts inbound TCP connections in the kernel's tables, which every container of a pod shares and may read.
//!
//! The tables are read from /proc because gVisor, as in GKE Sandbox, cannot list sockets over netlink.

use std::{
    collections::BTreeSet,
    fs::File,
    io::{self, BufRead, BufReader},
};

use anyhow::{Context, Result};
use tokio::task::yield_now;

const IPV4_TABLE: &str = "/proc/net/tcp";
const IPV6_TABLE: &str = "/proc/net/tcp6";
const ROWS_PER_YIELD: usize = 1024;

const ESTABLISHED: u8 = 1;
const FIN_WAIT1: u8 = 4;
const CLOSE_WAIT: u8 = 8;
const LAST_ACK: u8 = 9;
const CLOSING: u8 = 11;

pub struct ConnectionCounter<'a> {
    ports: &'a [u16],
    /// The table that last reached the count limit comes first.
    tables: [&'static str; 2],
}

#[derive(Default)]
struct Counts {
    open: usize,
    /// Closed by the client, with no data in flight to it.
    half_closed: usize,
    ports: BTreeSet<u16>,
}

impl<'a> ConnectionCounter<'a> {
    pub fn new(ports: &'a [u16]) -> Self {
        Self { ports, tables: [IPV4_TABLE, IPV6_TABLE] }
    }

    /// Returns `None` if no connection is open. Each row costs kernel time, so counting stops at `count_limit`.
    ///
    /// A probe counts like other traffic: it is short, so the next check falls between two probes.
    pub async fn describe_open_connections(&mut self, count_limit: usize) -> Result<Option<String>> {
        match self.scan_tables(count_limit).await? {
            // A table that changes while it is read can skip a row.
            None => self.scan_tables(count_limit).await,
            description => Ok(description),
        }
    }

    async fn scan_tables(&mut self, count_limit: usize) -> Result<Option<String>> {
        let mut counts = Counts::default();
        for table in self.tables {
            self.scan_table(table, count_limit, &mut counts).await.context(table)?;
            if counts.open >= count_limit {
                self.tables.sort_by_key(|other| *other != table);
                break;
            }
        }
        let ports = counts.ports.iter().map(|port| format!(":{port}")).collect::<Vec<_>>().join(", ");
        Ok(match counts.open {
            0 if counts.half_closed > 0 && self.has_active_half_closed() => {
                Some(format!("a half-closed connection is in use on {ports}"))
            }
            0 => None,
            open if open >= count_limit => Some(format!("{count_limit} or more connections open on {ports}")),
            1 => Some(format!("1 connection open on {ports}")),
            open => Some(format!("{open} connections open on {ports}")),
        })
    }

    /// If the kernel does not report which half-closed connections are active, they all count.
    fn has_active_half_closed(&self) -> bool {
        cfg_select! {
            target_os = "linux" => super::half_closed::is_any_active(self.ports).unwrap_or(true),
            _ => true,
        }
    }

    async fn scan_table(&self, table: &str, count_limit: usize, counts: &mut Counts) -> io::Result<()> {
        let mut rows = match File::open(table) {
            Err(error) if table == IPV6_TABLE && error.kind() == io::ErrorKind::NotFound => return Ok(()),
            file => BufReader::new(file?),
        };
        let mut line = String::new();
        loop {
            for _ in 0..ROWS_PER_YIELD {
                line.clear();
                if counts.open >= count_limit || rows.read_line(&mut line)? == 0 {
                    return Ok(());
                }
                let Some(row) = Row::parse(&line, self.ports) else { continue };
                match row.state {
                    ESTABLISHED => counts.open += 1,
                    CLOSE_WAIT if row.unacknowledged_bytes > 0 => counts.open += 1,
                    CLOSE_WAIT => counts.half_closed += 1,
                    // The server has closed, but the end of its response would be lost with the pod. FIN is one byte.
                    FIN_WAIT1 | CLOSING | LAST_ACK if row.unacknowledged_bytes > 1 => counts.open += 1,
                    _ => continue,
                }
                counts.ports.insert(row.local_port);
            }
            yield_now().await;
        }
    }
}

#[derive(Debug, PartialEq, Eq)]
struct Row {
    local_port: u16,
    state: u8,
    unacknowledged_bytes: u32,
}

impl Row {
    /// Returns `None` for the header, and for a socket whose local port is not in `ports`.
    fn parse(line: &str, ports: &[u16]) -> Option<Self> {
        let mut fields = line.split_ascii_whitespace();
        let local_port = u16::from_str_radix(fields.nth(1)?.split_once(':')?.1, 16).ok()?;
        Some(Self {
            local_port: ports.contains(&local_port).then_some(local_port)?,
            state: u8::from_str_radix(fields.nth(1)?, 16).ok()?,
            unacknowledged_bytes: u32::from_str_radix(fields.next()?.split_once(':')?.0, 16).ok()?,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parses_a_row_of_either_table() {
        for address in ["0600007F", "0000000000000000FFFF00000600007F"] {
            let line = format!("  7: {address}:1F90 {address}:1000 08 0000002A:00000001 00:00000000 00000000 0 0 1");
            let expected = Row { local_port: 8080, state: CLOSE_WAIT, unacknowledged_bytes: 42 };
            assert_eq!(Row::parse(&line, &[8080]), Some(expected));
            assert_eq!(Row::parse(&line, &[4096]), None);
        }
        assert_eq!(Row::parse("  sl  local_address rem_address   st", &[8080]), None);
    }
}
