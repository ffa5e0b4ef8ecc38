//! The command line, and the commands for people at a terminal.

mod columns;
pub mod doctor;
pub mod flags;
pub mod history;
pub mod intervene;
pub mod invocation;
pub mod plan;
pub mod release_all;
mod settings;
pub mod status;

/// Text from the cluster, made safe to print on a terminal.
fn printable(text: &str) -> String {
    let reorders = |c| matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    text.replace(|c: char| c.is_control() || reorders(c), " ")
}

/// A service account as `NAMESPACE:NAME`, for a table.
fn shorten_user(user: &str) -> &str {
    user.strip_prefix("system:serviceaccount:").unwrap_or(user)
}

/// The first few names, and a count of the rest.
fn some_of(mut names: Vec<String>) -> String {
    const MOST_NAMED: usize = 20;
    let more = names.len().saturating_sub(MOST_NAMED);
    names.truncate(MOST_NAMED);
    names.extend((more > 0).then(|| format!("and {more} more")));
    names.join(", ")
}

/// As in `1 pod` and `2 pods`.
fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// An error and its causes on one line. Many errors already quote their cause, which is then left out.
pub fn explain(error: &anyhow::Error) -> String {
    let mut said = String::new();
    for cause in error.chain().map(ToString::to_string) {
        // A YAML error goes on to quote the kubeconfig, credentials and all.
        let cause = cause.lines().next().unwrap_or_default();
        if !said.contains(cause) {
            said = if said.is_empty() { cause.into() } else { format!("{said}: {cause}") };
        }
    }
    printable(&said)
}
