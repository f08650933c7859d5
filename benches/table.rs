//! The one table of speed and cost.

use std::time::Duration;

use crate::samples::percentiles;

pub(crate) fn heading() {
    line(["Milliseconds, unless the row says", "p50", "p90", "p99", "Python p50", "Ratio at p50"]);
    println!("|{:-<48}|{:->10}|{:->10}|{:->10}|{:->12}|{:-<29}|", "", ":", ":", ":", ":", "");
}

fn line([name, p50, p90, p99, python, ratio]: [&str; 6]) {
    println!("| {name:46} | {p50:>8} | {p90:>8} | {p99:>8} | {python:>10} | {ratio:27} |");
}

fn figure(value: f64) -> String {
    format!("{value:.digits$}", digits = if value < 1.0 { 3 } else { 1 })
}

/// The samples of one operation: up to the result of `true`, and of `python3 -c 1`.
#[derive(Clone, Default)]
pub(crate) struct Row {
    pub(crate) plain: Vec<Duration>,
    pub(crate) python: Vec<Duration>,
}

impl Row {
    pub(crate) fn add(&mut self, argv: &[&str], time: Duration) {
        if argv == crate::PYTHON { &mut self.python } else { &mut self.plain }.push(time);
    }

    pub(crate) fn print(&self, name: &str) {
        self.print_with(name, "");
    }

    pub(crate) fn print_over(&self, name: &str, other: &Self, of: &str) {
        let ratio = percentiles(&self.plain)[0] / percentiles(&other.plain)[0];
        self.print_with(name, &format!("{ratio:.2} × {of}"));
    }

    fn print_with(&self, name: &str, ratio: &str) {
        let [p50, p90, p99] = percentiles(&self.plain).map(figure);
        let python = Some(&self.python).filter(|times| !times.is_empty());
        let python = python.map_or(String::new(), |times| figure(percentiles(times)[0]));
        line([name, &p50, &p90, &p99, &python, ratio]);
    }
}

/// A row that has one figure.
pub(crate) fn value(name: &str, value: f64) {
    line([name, &figure(value), "", "", "", ""]);
}
