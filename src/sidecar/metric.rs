//! Sums one metric over a Prometheus text page, a piece at a time.

/// Only this much of a line is kept.
const LONGEST_LINE: usize = 16 * 1024;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// A misspelt name must not read as an idle worker.
    #[error("the page has no such metric")]
    Absent,
    #[error("a sample of the metric is unreadable")]
    Unreadable,
}

pub struct Sum<'a> {
    name: &'a str,
    line: Vec<u8>,
    total: Option<f64>,
}

impl<'a> Sum<'a> {
    pub fn new(name: &'a str) -> Self {
        Self { name, line: Vec::new(), total: None }
    }

    pub fn feed(&mut self, data: &[u8]) -> Result<(), Error> {
        for piece in data.split_inclusive(|byte| *byte == b'\n') {
            let room = LONGEST_LINE.saturating_sub(self.line.len());
            self.line.extend_from_slice(piece.get(..room).unwrap_or(piece));
            if piece.ends_with(b"\n") {
                self.end_line()?;
            }
        }
        Ok(())
    }

    pub fn finish(mut self) -> Result<f64, Error> {
        self.end_line()?;
        self.total.ok_or(Error::Absent)
    }

    fn end_line(&mut self) -> Result<(), Error> {
        let line = self.line.trim_ascii();
        let rest = line.strip_prefix(self.name.as_bytes());
        if let Some(rest) = rest.filter(|rest| matches!(rest.first(), None | Some(b'{' | b' ' | b'\t'))) {
            let value = value(rest).filter(|_| self.line.len() < LONGEST_LINE).ok_or(Error::Unreadable)?;
            *self.total.get_or_insert(0.0) += value;
        } else if words(line).eq([b"#".as_slice(), b"TYPE", self.name.as_bytes(), b"gauge"]) {
            // A gauge with labels has no samples until it is first used.
            self.total.get_or_insert(0.0);
        }
        self.line.clear();
        Ok(())
    }
}

/// The value in what follows a sample's name: labels, if any, the value, and perhaps a timestamp.
fn value(rest: &[u8]) -> Option<f64> {
    let rest = rest.trim_ascii_start();
    let rest = if rest.starts_with(b"{") { after_labels(rest)? } else { rest };
    str::from_utf8(words(rest).next()?).ok()?.parse().ok()
}

fn after_labels(text: &[u8]) -> Option<&[u8]> {
    let (mut bytes, mut quoted) = (text.iter(), false);
    loop {
        match bytes.next()? {
            b'\\' => _ = bytes.next(),
            b'"' => quoted = !quoted,
            b'}' if !quoted => return Some(bytes.as_slice()),
            _ => {}
        }
    }
}

fn words(text: &[u8]) -> impl Iterator<Item = &[u8]> {
    text.split(u8::is_ascii_whitespace).filter(|word| !word.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sum(page: &str, piece: usize) -> Result<f64, Error> {
        let mut sum = Sum::new("jobs");
        page.as_bytes().chunks(piece).try_for_each(|piece| sum.feed(piece))?;
        sum.finish()
    }

    #[test]
    fn sums_every_series_however_the_page_is_cut() {
        let page =
            "# HELP jobs 9\njobs_total 9\njobs{a=\"} 9 \\\"\",b=\"\\\\\"} 1 1700000000\r\n jobs {} 2e0\njobs\t4.0";
        for piece in 1..=page.len() {
            assert_eq!(sum(page, piece), Ok(7.0));
        }
    }

    #[test]
    fn only_a_declared_gauge_is_zero_without_samples() {
        assert_eq!(sum("# TYPE jobs gauge\n", 9), Ok(0.0));
        for page in ["", "<html>", "jobs_total 0\n", "# TYPE jobs counter\njobs_total 3\n"] {
            assert_eq!(sum(page, 9), Err(Error::Absent), "{page:?}");
        }
    }

    #[test]
    fn an_unreadable_sample_is_not_zero() {
        let long = format!("jobs {}1\n", "0".repeat(LONGEST_LINE));
        for page in ["jobs 0\njobs", "jobs{a=\"} 0", "jobs none", &long] {
            assert_eq!(sum(page, 999), Err(Error::Unreadable));
        }
        assert!(sum("jobs NaN", 9).unwrap().is_nan());
        assert_eq!(sum(&format!("other_{long}jobs 0"), 999), Ok(0.0));
    }
}
