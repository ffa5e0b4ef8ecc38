//! The values of `gracedelete.io/wait-for` and `gracedelete.io/notify`.

use std::{fmt, time::Duration};

use super::duration::unquote;

/// The kubelet starts a pod's hooks in no order, so the sidecar's own may arrive this long after a container's.
pub const OWN_HOOK_TIMEOUT: Duration = Duration::from_secs(2);
pub const NOTIFY_TIMEOUT: Duration = Duration::from_secs(10);

const LONGEST_TEXT: usize = 1024;
const MOST_ITEMS: usize = 8;
/// How much of the user's text an error repeats.
const LONGEST_QUOTE: usize = 40;

/// An HTTP URL on localhost. `path` starts with a slash and includes the query.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LocalUrl {
    pub port: u16,
    pub path: String,
}

/// One thing to wait for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Work {
    /// Done when no inbound connection is open.
    Connections,
    /// Done when the URL answers with 2xx.
    Idle(LocalUrl),
    /// Done when the Prometheus metric sums to zero.
    Metric { url: LocalUrl, name: String },
}

/// Why a text is not a list of work. What it quotes is short and printable.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("it is empty; write connections, or a URL such as http://localhost:8080/idle")]
    Empty,
    #[error("it is longer than {LONGEST_TEXT} bytes")]
    TooLong,
    #[error("it has more than {MOST_ITEMS} items")]
    TooMany,
    #[error("\"{0}\" is neither connections nor a URL such as http://localhost:8080/idle")]
    Unknown(String),
    #[error("\"{0}\" has a space in it; items are separated by commas")]
    Space(String),
    #[error("the scheme must be http, not \"{0}\"")]
    Scheme(String),
    #[error("the host must be localhost, not \"{0}\"")]
    Host(String),
    #[error("\"{0}\" is not a port from 1 to 65535")]
    Port(String),
    #[error("the path \"{0}\" has a character that must be percent-encoded")]
    Path(String),
    #[error("\"{0}\" is not a metric's name such as jobs_running, without labels")]
    Metric(String),
    #[error("it must be a URL such as http://localhost:8080/quiet, without a #metric")]
    NotNotifyUrl,
}

/// Reads items that commas or line ends separate, and drops repeats. Paths and metrics keep their letter case.
pub fn parse(text: &str) -> Result<Vec<Work>, Error> {
    if text.len() > LONGEST_TEXT {
        return Err(Error::TooLong);
    }
    let mut list = Vec::new();
    for item in text.split([',', '\n']).map(unquote).filter(|item| !item.is_empty()) {
        let work = work(item)?;
        if !list.contains(&work) {
            list.push(work);
        }
    }
    match list.len() {
        0 => Err(Error::Empty),
        // The sidecar is given the list as `join` writes it, which can be longer than what was typed.
        1..=MOST_ITEMS if join(&list).len() > LONGEST_TEXT => Err(Error::TooLong),
        1..=MOST_ITEMS => Ok(list),
        _ => Err(Error::TooMany),
    }
}

/// Reads the value of `notify`: the same list as [`parse`], of plain URLs only.
pub fn parse_notify(text: &str) -> Result<Vec<LocalUrl>, Error> {
    let items = parse(text).map_err(|error| match error {
        Error::Empty | Error::Unknown(_) | Error::Metric(_) => Error::NotNotifyUrl,
        other => other,
    })?;
    let extract_url = |item| if let Work::Idle(url) = item { Ok(url) } else { Err(Error::NotNotifyUrl) };
    items.into_iter().map(extract_url).collect()
}

/// The text that [`parse`] or [`parse_notify`] reads back as `list`.
pub fn join(list: &[impl fmt::Display]) -> String {
    list.iter().map(ToString::to_string).collect::<Vec<_>>().join(",")
}

fn work(item: &str) -> Result<Work, Error> {
    if item.eq_ignore_ascii_case("connections") {
        return Ok(Work::Connections);
    }
    let (url, name) = item.split_once('#').map_or((item, None), |(url, name)| (url.trim(), Some(name.trim())));
    let (scheme, rest) = url.split_once("://").ok_or_else(|| Error::Unknown(quote(item)))?;
    if url.contains(char::is_whitespace) {
        return Err(Error::Space(quote(item)));
    }
    if !scheme.eq_ignore_ascii_case("http") {
        return Err(Error::Scheme(quote(scheme)));
    }
    let (port, path) = split_port_and_path(rest)?;
    // The value becomes a container's argument, in which the kubelet expands `$`.
    if !path.chars().all(|c| c.is_ascii_alphanumeric() || "/?-._~%!&()*+;=:@[]".contains(c)) {
        return Err(Error::Path(quote(&path)));
    }
    match name {
        None => Ok(Work::Idle(LocalUrl { port, path })),
        Some(name) if is_metric_name(name) => Ok(Work::Metric { url: LocalUrl { port, path }, name: name.to_owned() }),
        Some(name) => Err(Error::Metric(quote(name))),
    }
}

/// Splits what follows a URL's `://`, whose host must be a spelling of localhost.
fn split_port_and_path(text: &str) -> Result<(u16, String), Error> {
    let (authority, path) = text.split_at(text.find(['/', '?']).unwrap_or(text.len()));
    let (host, port) = match authority.rsplit_once(':') {
        Some((host, port)) if !port.contains([']', '@']) => (host, Some(port)),
        _ => (authority, None),
    };
    if !["localhost", "127.0.0.1", "[::1]"].iter().any(|name| host.eq_ignore_ascii_case(name)) {
        // What stands before an @ may be a password, and errors end up in Events.
        return Err(Error::Host(
            host.rsplit_once('@').map_or_else(|| quote(host), |(_, h)| quote(&format!("...@{h}"))),
        ));
    }
    let number = |port: &str| port.parse().ok().filter(|number| *number != 0).ok_or_else(|| Error::Port(quote(port)));
    Ok((port.map_or(Ok(80), number)?, format!("/{}", path.strip_prefix('/').unwrap_or(path))))
}

fn is_metric_name(name: &str) -> bool {
    name.starts_with(|c: char| !c.is_ascii_digit())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || "_:".contains(c))
}

fn quote(text: &str) -> String {
    let printable = text.chars().map(|c| if c.is_ascii_graphic() || c == ' ' { c } else { '?' });
    let cut = if text.chars().count() > LONGEST_QUOTE { "..." } else { "" };
    printable.take(LONGEST_QUOTE).chain(cut.chars()).collect()
}

impl fmt::Display for LocalUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "http://localhost:{}{}", self.port, self.path)
    }
}

impl fmt::Display for Work {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Connections => f.write_str("connections"),
            Self::Idle(url) => url.fmt(f),
            Self::Metric { url, name } => write!(f, "{url}#{name}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ALL: &str = "connections,http://localhost:8080/Idle?a=1,http://localhost:9090/metrics#Jobs_running";

    #[test]
    fn reads_what_people_type() {
        let all = vec![
            Work::Connections,
            Work::Idle(LocalUrl { port: 8080, path: "/Idle?a=1".into() }),
            Work::Metric { url: LocalUrl { port: 9090, path: "/metrics".into() }, name: "Jobs_running".into() },
        ];
        assert_eq!(join(&all), ALL);
        for text in [
            ALL,
            &format!(" \"{ALL},\"\r\n"),
            &format!("{ALL},{ALL}"),
            &ALL.replace(',', "\r\n"),
            "'Connections' , HTTP://127.0.0.1:8080/Idle?a=1,, \"http://[::1]:9090/metrics # Jobs_running\"",
            &ALL.replace("localhost", "LocalHost"),
        ] {
            assert_eq!(parse(text).as_ref(), Ok(&all), "{text:?}");
        }
    }

    #[test]
    fn notify_accepts_plain_urls_only() {
        let urls = parse_notify(" 'HTTP://127.0.0.1:8080/quiet',\r\nhttp://[::1]:9901/drain?graceful\n").unwrap();
        assert_eq!(join(&urls), "http://localhost:8080/quiet,http://localhost:9901/drain?graceful");
        for text in ["", "true", "connections", "http://localhost/metrics#jobs", "http://localhost/a,connections"] {
            assert_eq!(parse_notify(text), Err(Error::NotNotifyUrl), "{text:?}");
        }
        assert_eq!(parse_notify("http://example.com/quiet"), Err(Error::Host("example.com".into())));
    }

    #[test]
    fn port_and_path_may_be_left_out() {
        assert_eq!(
            join(&parse("http://[::1],http://localhost:1?a").unwrap()),
            "http://localhost:80/,http://localhost:1/?a"
        );
    }

    #[test]
    fn names_what_is_wrong() {
        let nine: Vec<_> = (1..=9).map(|port| format!("http://localhost:{port}")).collect();
        for (text, error) in [
            (" ,'' ", Error::Empty),
            (&",".repeat(1025), Error::TooLong),
            (&nine.join(","), Error::TooMany),
            ("connection", Error::Unknown("connection".into())),
            ("localhost:80/idle", Error::Unknown("localhost:80/idle".into())),
            ("connections http://localhost", Error::Space("connections http://localhost".into())),
            ("https://localhost/", Error::Scheme("https".into())),
            ("http://localhost.example/", Error::Host("localhost.example".into())),
            ("http://localhost:80@example/", Error::Host("...@example".into())),
            ("http://me:secret@localhost:80/", Error::Host("...@localhost".into())),
            ("http://localhost:0/", Error::Port("0".into())),
            ("http://localhost:65536/", Error::Port("65536".into())),
            ("http://localhost:http/", Error::Port("http".into())),
            ("http://localhost/$(HOME)", Error::Path("/$(HOME)".into())),
            ("http://localhost/#", Error::Metric(String::new())),
            ("http://localhost/#jobs{a=b}", Error::Metric("jobs{a=b}".into())),
        ] {
            assert_eq!(parse(text), Err(error), "{text:?}");
        }
    }

    #[test]
    fn any_text_round_trips_or_gives_a_short_printable_error() {
        let pieces =
            ["http://localhost", "connections", ":", "80", "/", "?", "#", ",", "'", " ", "\x1b", "é", "a", "@"];
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..20_000 {
            let text: String = (0..random.usize(..9)).map(|_| pieces[random.usize(..pieces.len())]).collect();
            match parse(&text).map_err(|error| error.to_string()) {
                Ok(list) => assert_eq!(parse(&join(&list)), Ok(list), "{text:?}"),
                Err(error) => assert!(error.len() < 130 && !error.contains(char::is_control), "{error:?}"),
            }
        }
    }

    #[test]
    fn the_longest_list_round_trips() {
        let text = |length| format!("http://[::1]/{}", "a".repeat(length));
        let longest = (0..LONGEST_TEXT).rev().find_map(|length| parse(&text(length)).ok()).unwrap();
        assert_eq!(parse(&join(&longest)), Ok(longest));
    }
}
