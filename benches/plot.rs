//! How the times to a first result are distributed, as an SVG file.

use std::{path::Path, sync::Mutex};

use anyhow::Result;
use plotters::prelude::*;

use crate::table::Row;

const COLOURS: [RGBColor; 4] =
    [RGBColor(0, 114, 178), RGBColor(120, 120, 120), RGBColor(213, 94, 0), RGBColor(0, 158, 115)];

/// Each curve's name, and its milliseconds in order.
#[derive(Default)]
pub(crate) struct Plot(Mutex<Vec<(&'static str, Vec<f64>)>>);

impl Plot {
    pub(crate) fn add(&self, name: &'static str, row: &Row) {
        let mut times: Vec<_> = row.plain.iter().map(|time| time.as_secs_f64() * 1000.0).collect();
        times.sort_by(f64::total_cmp);
        self.0.lock().expect("no panic").push((name, times));
    }

    pub(crate) fn draw(&self, title: &str, path: &Path) -> Result<()> {
        let curves = self.0.lock().expect("no panic");
        let font = ("sans-serif", 17);
        let times = || curves.iter().flat_map(|(_, times)| times).copied();
        let range = times().fold(10.0, f64::min)..times().fold(1000.0, f64::max);
        let area = SVGBackend::new(path, (760, 360)).into_drawing_area();
        area.fill(&WHITE)?;
        let mut chart = ChartBuilder::on(&area)
            .caption(title, font)
            .margin(16)
            .x_label_area_size(44)
            .y_label_area_size(52)
            .build_cartesian_2d(range.log_scale(), 0.0..100.0)?;
        chart
            .configure_mesh()
            .label_style(font)
            .x_label_formatter(&|time| format!("{time:.0}"))
            .y_label_formatter(&|share| format!("{share:.0}"))
            .y_labels(6)
            .y_max_light_lines(0)
            .x_desc("Milliseconds to the result of true")
            .y_desc("% of samples")
            .draw()?;
        for ((name, times), colour) in curves.iter().zip(COLOURS.iter().cycle()) {
            let share = |rank: usize| 100.0 * (rank + 1) as f64 / times.len() as f64;
            let points = times.iter().enumerate().map(|(rank, time)| (*time, share(rank)));
            let style = colour.stroke_width(2);
            let line = chart.draw_series(LineSeries::new(points, style))?;
            line.label(*name).legend(move |(x, y)| PathElement::new([(x, y), (x + 18, y)], style));
        }
        let mut legend = chart.configure_series_labels();
        legend.position(SeriesLabelPosition::MiddleMiddle).background_style(WHITE);
        legend.label_font(font).draw()?;
        Ok(area.present()?)
    }
}
