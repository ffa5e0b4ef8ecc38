//! Durations as Go writes them, read the same way from a flag and from an annotation.

use chrono::TimeDelta;

/// The longest duration accepted anywhere.
pub const LONGEST: TimeDelta = TimeDelta::hours(720);
const LONGEST_TEXT: usize = 64;

/// Why a text is not a duration.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("it needs a unit, as in {0}s or {0}m")]
    NoUnit(String),
    #[error("it is not a duration such as 10s, 1m30s or 500ms")]
    Unreadable,
    #[error("it is longer than the limit of 720h")]
    TooLong,
}

/// Drops the spaces, line ends and quotes that a value picks up on its way through YAML and shells.
pub fn unquote(text: &str) -> &str {
    text.trim_matches(|c: char| c.is_whitespace() || c == '"' || c == '\'')
}

/// Reads `90s`, `1m30s`, `1.5h` or `0`, in any letter case and with spaces around the units.
pub fn parse(text: &str) -> Result<TimeDelta, Error> {
    let text = unquote(text);
    let numeric = |c: char| c.is_ascii_digit() || c == '.';
    if text.len() > LONGEST_TEXT || !text.starts_with(numeric) {
        return Err(Error::Unreadable);
    }
    let mut joined = String::with_capacity(text.len());
    for word in text.split_whitespace() {
        // "1 0s" could be 10s or a typo, and "1m s" is not "1ms".
        if !joined.is_empty() && joined.ends_with(numeric) == word.starts_with(numeric) {
            return Err(Error::Unreadable);
        }
        joined.push_str(&word.to_ascii_lowercase());
    }
    if joined == "0" {
        return Ok(TimeDelta::zero());
    }
    if joined.ends_with(numeric) {
        return Err(match joined.chars().all(numeric) {
            true => Error::NoUnit(joined),
            false => Error::Unreadable,
        });
    }
    let read: kube::core::Duration = joined.parse().map_err(|_| Error::Unreadable)?;
    TimeDelta::from_std(read.into()).ok().filter(|length| *length <= LONGEST).ok_or(Error::TooLong)
}

/// Whole seconds, rounded up and never negative.
pub fn seconds(length: TimeDelta) -> i64 {
    (length.num_milliseconds().max(0) + 999) / 1000
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_what_people_type() {
        for text in ["90s", "1m30s", "1.5m", " 90s\r\n", "\"90s\"", "'1M30S'", "1m 30s", "90 s", "90000ms"] {
            assert_eq!(parse(text), Ok(TimeDelta::seconds(90)), "{text:?}");
        }
        assert_eq!(parse("0"), Ok(TimeDelta::zero()));
        assert_eq!(parse("720h"), Ok(LONGEST));
    }

    #[test]
    fn names_what_is_wrong() {
        assert_eq!(parse("10"), Err(Error::NoUnit("10".into())));
        assert_eq!(parse("721h"), Err(Error::TooLong));
        for text in ["", "s", "-5s", "+5s", "1 0s", "1m s", "1m30", "1m0", "1d", "1e9s", "NaN", "1,5s", "１０s"] {
            assert_eq!(parse(text), Err(Error::Unreadable), "{text:?}");
        }
        assert!(parse(&format!("{}h", "9".repeat(60))).is_err());
    }
}
