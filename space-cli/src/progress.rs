//! Progress on standard error: a bar on a terminal, and a line for each task elsewhere.

use std::{
    io::{IsTerminal, Write},
    sync::{Arc, Mutex},
    time::Duration,
};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use space_sandbox::Step;

#[derive(Clone, Default)]
pub(crate) struct Reporter(Arc<Mutex<Option<ProgressBar>>>);

impl Reporter {
    pub(crate) fn listener(&self) -> impl Fn(Step<'_>) + Send + Sync + use<> {
        let reporter = self.clone();
        move |step| reporter.show(step)
    }

    fn show(&self, step: Step<'_>) {
        let Ok(mut shown) = self.0.lock() else { return };
        shown.take_if(|bar| bar.message() != step.task);
        shown.get_or_insert_with(|| begin(step)).set_position(step.done);
    }

    /// Makes way for other output.
    pub(crate) fn clear(&self) {
        drop(self.0.lock().map(|mut shown| shown.take()));
    }
}

fn begin(step: Step<'_>) -> ProgressBar {
    if !std::io::stderr().is_terminal() {
        let _ = writeln!(std::io::stderr(), "space: {}", step.task);
    }
    let layout = match step.total {
        Some(_) => "{spinner} {msg} {wide_bar} {bytes}/{total_bytes}",
        None => "{spinner} {wide_msg}",
    };
    let bar = ProgressBar::new(step.total.unwrap_or(0))
        .with_style(ProgressStyle::with_template(layout).expect("the layout is valid"))
        .with_message(step.task.to_owned())
        .with_finish(ProgressFinish::AndClear);
    bar.enable_steady_tick(Duration::from_millis(100));
    bar
}
