//! Draws each ratio that has a target as a bar, on a logarithmic scale.

use std::fmt::Write;

use crate::harness::Outcome;

const WIDTH: f64 = 1_000.;
const LABELS: f64 = 560.;
const ROW: f64 = 20.;
const TOP: f64 = 56.;
/// The ends of the scale, as powers of two.
const SCALE: (f64, f64) = (-1., 7.);

fn x(ratio: f64) -> f64 {
    let share = (ratio.log2().clamp(SCALE.0, SCALE.1) - SCALE.0) / (SCALE.1 - SCALE.0);
    LABELS + share * (WIDTH - LABELS - 60.)
}

pub fn svg(outcomes: &[Outcome]) -> String {
    let rows: Vec<_> = (outcomes.iter())
        .flat_map(|outcome| outcome.ratios.iter().map(move |ratio| (outcome, ratio)))
        .filter_map(|(outcome, ratio)| Some((outcome, ratio, ratio.target?)))
        .collect();
    let bottom = TOP + ROW * rows.len() as f64;
    let mut svg = format!(
        "<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 {WIDTH} {}' font-family='sans-serif' \
         font-size='12'>\n<rect width='100%' height='100%' fill='white'/>\n<text x='10' y='20' \
         font-size='14'>Millpond's throughput over its peer's. A black mark is the target, and \
         orange misses it.</text>\n",
        bottom + 10.
    );
    for power in SCALE.0 as i32..=SCALE.1 as i32 {
        let (ratio, y) = (2_f64.powi(power), TOP - 10.);
        let x = x(ratio);
        let _ = writeln!(
            svg,
            "<path d='M{x:.0} {TOP}V{bottom}' stroke='#ddd'/>\
             <text x='{x:.0}' y='{y}' text-anchor='middle'>{ratio}x</text>"
        );
    }
    for (row, (outcome, ratio, target)) in rows.into_iter().enumerate() {
        let (top, text) = (TOP + ROW * row as f64, TOP + ROW * row as f64 + 14.);
        let (one, end, mark) = (x(1.), x(ratio.ratio), x(target));
        let (left, width, after) = (one.min(end), (end - one).abs(), end.max(mark).max(one) + 6.);
        let colour = if ratio.ratio >= target {
            "#2b7bba"
        } else {
            "#e08214"
        };
        let interface = ratio.ours.trim_start_matches("millpond");
        let (suite, case, peer, value) = (outcome.suite, &outcome.case, &ratio.peer, ratio.ratio);
        let _ = writeln!(
            svg,
            "<text x='10' y='{text}'>{suite}{interface}: {case}, over {peer}</text>\
             <rect x='{left:.1}' y='{}' width='{width:.1}' height='14' fill='{colour}'/>\
             <path d='M{mark:.1} {}v18' stroke='black' stroke-width='2'/>\
             <text x='{after:.0}' y='{text}'>{value:.2}x</text>",
            top + 3.,
            top + 1.,
        );
    }
    svg + "</svg>\n"
}
