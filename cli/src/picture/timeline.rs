//! The chart of live and held memory over a trace.

use vmpool_cli::size::Bytes;

use super::page::{MARGIN, Page, WIDTH};
use super::recording::Recording;
use crate::grid::count;

const HEIGHT: f64 = 290.0;
const TOP: f64 = 10.0;
const BASE: f64 = HEIGHT - 28.0;

impl Page {
    /// Draws one trace's live bytes, under a line for what each named allocator held.
    pub fn timeline(&mut self, lines: &[(&str, &Recording)]) {
        let Some(&(_, Recording { samples, ops, .. })) = lines.first() else { return };
        let peaks = lines.iter().map(|(_, recording)| recording.peak_held());
        let highest = peaks.chain(samples.iter().map(|sample| sample.live)).fold(8, u64::max);
        let tick = (highest / 6).next_power_of_two();
        let ticks = highest.div_ceil(tick);
        let y = |bytes: u64| BASE - (BASE - TOP) * bytes as f64 / (ticks * tick) as f64;
        let x = |index: usize| MARGIN + (WIDTH - MARGIN) * index as f64 / samples.len() as f64;
        let steps = |values: &mut dyn Iterator<Item = u64>| -> String {
            let step = |(bytes, index)| format!("V{:.1}H{:.1}", y(bytes), x(index));
            format!("M{MARGIN} {BASE}{}", values.zip(1..).map(step).collect::<String>())
        };

        let mut legend = vec![("live".to_owned(), "live".to_owned())];
        for (series, (name, _)) in lines.iter().enumerate() {
            legend.push((format!("series{series}"), format!("held by {name}")));
        }
        self.begin_figure("Memory over time", &legend, HEIGHT);
        for bytes in (0..=ticks).map(|index| index * tick) {
            self.markup(format_args!(
                "<path class=\"rule\" d=\"M{MARGIN} {:.1}H{WIDTH}\"/>",
                y(bytes)
            ));
            self.label(MARGIN - 8.0, y(bytes) + 4.0, "end", Bytes(bytes).short());
        }
        let live = steps(&mut samples.iter().map(|sample| sample.live));
        self.markup(format_args!("<path class=\"live\" d=\"{live}V{BASE}\"/>"));
        for (series, (_, recording)) in lines.iter().enumerate().rev() {
            let held = steps(&mut recording.held.iter().copied());
            self.markup(format_args!("<path class=\"held series{series}\" d=\"{held}\"/>"));
        }
        self.label(MARGIN, BASE + 20.0, "start", 0);
        self.label(WIDTH, BASE + 20.0, "end", format_args!("{} operations", count(*ops as u64)));
        self.end_figure();
    }
}
