//! Timings, and the table that shows them.

use std::time::Duration;

pub(crate) fn heading() {
    println!("| {:44} | {:>8} | {:>8} | {:>8} |", "Milliseconds", "p50", "p90", "p99");
    println!("|{:-<46}|{:->10}|{:->10}|{:->10}|", "", ":", ":", ":");
}

/// The 50th, 90th and 99th by nearest rank, in milliseconds.
pub(crate) fn percentiles(times: &[Duration]) -> [f64; 3] {
    let mut times = times.to_vec();
    times.sort();
    [50, 90, 99]
        .map(|percent| times[(times.len() * percent).div_ceil(100) - 1].as_secs_f64() * 1000.0)
}

pub(crate) fn row(name: &str, times: Vec<Duration>) {
    let [p50, p90, p99] = percentiles(&times);
    let digits = if p50 < 1.0 { 3 } else { 1 };
    println!("| {name:44} | {p50:8.digits$} | {p90:8.digits$} | {p99:8.digits$} |");
}
