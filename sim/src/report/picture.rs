//! One run as an SVG: time runs to the right, with lanes for faults, requests and connections.

use std::collections::BTreeSet;
use std::time::Duration;

use humantime::format_duration;
use svg::node::element::{Group, Rectangle, Text};
use svg::{Document, Node};

use super::table::summary;
use crate::Run;
use crate::records::{Connection, Outcome, Time};

const WIDTH: i64 = 960;
const LEFT: i64 = 130;
const RIGHT: i64 = WIDTH - 24;
const TOP: i64 = 86;
const LANE: i64 = 14;
const BAR: i64 = 10;
const GAP: i64 = 10;

/// Past these numbers, lanes are shared.
const CONNECTION_LANES: usize = 48;
const REQUEST_LANES: usize = 6;

const INK: &str = "#24292f";
const FAINT: &str = "#57606a";
const GRID: &str = "#e4e8ec";

/// A colour, and its entry in the legend. The palette also suits colour-blind readers.
type Paint = (&'static str, &'static str);
const FAULT: Paint = ("#f0c05a", "fault");
const SUCCEEDED: Paint = ("#009e73", "succeeded");
const FAILED: Paint = ("#d5400a", "failed");
const GAVE_UP: Paint = ("#cc79a7", "given up");
const DIALLING: Paint = ("#b9c0c8", "dialling");
const OPEN: Paint = ("#a9d3f0", "open");
const STATEMENT: Paint = ("#0062a3", "statement");
const DEAD: Paint = ("#3a3f45", "dead, not yet closed");

/// The picture of a run.
pub fn picture(run: &Run) -> String {
    let hosts = 0..run.scenario.hosts;
    let audits = hosts.clone().map(|host| run.records.audit_began(host));
    let mut canvas = Canvas {
        end: audits
            .max()
            .unwrap_or_default()
            .min(run.records.ended)
            .max(Duration::from_millis(1)),
        y: TOP,
        bars: Vec::new(),
        drawn: BTreeSet::new(),
        labels: Group::new(),
    };
    canvas.faults(run);
    for host in hosts {
        let prefix = if run.scenario.hosts > 1 {
            format!("app{} ", host + 1)
        } else {
            String::new()
        };
        canvas.requests(run, host, &prefix);
        canvas.connections(run, host);
    }
    canvas.finish(run).to_string() + "\n"
}

struct Canvas {
    end: Time,
    /// The top of the next lane.
    y: i64,
    bars: Vec<Rectangle>,
    /// A run may have far more requests than the picture has pixels.
    drawn: BTreeSet<(i64, i64, i64, Paint)>,
    labels: Group,
}

impl Canvas {
    fn faults(&mut self, run: &Run) {
        self.label("faults");
        let mut lanes = Lanes::up_to(usize::MAX);
        for span in &run.records.faults {
            let name = span.fault.to_string();
            // The name goes inside a bar that has room, and else to the side that has more.
            let (from, to, length) = (
                self.x(span.began),
                self.x(span.healed),
                6 * name.len() as i64,
            );
            let start = match () {
                () if to - from > length + 8 => from + 4,
                () if to + length < RIGHT => to + 6,
                () => from - length - 4,
            };
            let lane = lanes.take(from.min(start), to.max(start + length));
            self.bar(lane, span.began, Some(span.healed), FAULT);
            self.labels
                .append(text(start, self.y + lane * LANE + 9, &name, INK));
        }
        self.y += lanes.height() + GAP;
    }

    fn requests(&mut self, run: &Run, host: usize, prefix: &str) {
        self.label(&format!("{prefix}requests"));
        let mut lanes = Lanes::up_to(REQUEST_LANES);
        let requests = run
            .records
            .workload()
            .filter(|request| request.host == host);
        let mut placed: Vec<_> = requests
            .map(|r| (lanes.take(self.x(r.began), self.x(r.ended)), r))
            .collect();
        // Where requests overlap, failures show.
        placed.sort_by_key(|(_, request)| request.outcome);
        for (lane, request) in placed {
            let paint = match request.outcome {
                Outcome::Ok => SUCCEEDED,
                Outcome::GaveUp => GAVE_UP,
                _ => FAILED,
            };
            self.bar(lane, request.began, Some(request.ended), paint);
        }
        self.y += lanes.height() + GAP;
    }

    fn connections(&mut self, run: &Run, host: usize) {
        let end = run.records.audit_began(host);
        let all = run
            .records
            .connections
            .iter()
            .filter(|c| c.host == host && c.dialled < end);
        let (pooled, others): (Vec<_>, Vec<_>) = all.partition(|c| c.is_pooled());
        if pooled.len() <= CONNECTION_LANES {
            for (index, connection) in pooled.iter().enumerate() {
                let server = if run.scenario.servers() > 1 {
                    format!(", db{}", connection.server + 1)
                } else {
                    String::new()
                };
                self.label(&format!("connection {}{server}", index + 1));
                self.life(0, connection);
                self.y += LANE;
            }
        } else {
            self.shared_lanes("connections", &pooled, CONNECTION_LANES);
        }
        let (spares, failed): (Vec<_>, Vec<_>) =
            others.into_iter().partition(|c| c.errand.is_some());
        self.shared_lanes("spare", &spares, 1);
        self.shared_lanes("failed dials", &failed, REQUEST_LANES);
        self.y += GAP;
    }

    fn shared_lanes(&mut self, name: &str, connections: &[&Connection], most: usize) {
        if connections.is_empty() {
            return;
        }
        self.label(name);
        let mut lanes = Lanes::up_to(most);
        for connection in connections {
            let lane = lanes.take(
                self.x(connection.dialled),
                self.x(connection.closed.unwrap_or(self.end)),
            );
            self.life(lane, connection);
        }
        self.y += lanes.height();
    }

    fn life(&mut self, lane: i64, connection: &Connection) {
        self.bar(lane, connection.dialled, connection.closed, DIALLING);
        let Some(opened) = connection.opened else {
            return;
        };
        self.bar(lane, opened, connection.closed, OPEN);
        for statement in &connection.statements {
            let closed = connection.closed.unwrap_or(Time::MAX);
            self.bar(
                lane,
                statement.began,
                statement.ended.map(|ended| ended.min(closed)),
                STATEMENT,
            );
        }
        if let Some(death) = connection.death {
            self.bar(lane, death.at, connection.closed, DEAD);
        }
    }

    fn x(&self, time: Time) -> i64 {
        LEFT + ((RIGHT - LEFT) as f64 * time.min(self.end).div_duration_f64(self.end)) as i64
    }

    fn bar(&mut self, lane: i64, from: Time, to: Option<Time>, paint: Paint) {
        let (x, y) = (self.x(from), self.y + lane * LANE);
        let width = (self.x(to.unwrap_or(self.end)) - x).max(2);
        if from <= self.end && self.drawn.insert((x, y, width, paint)) {
            self.bars.push(rectangle(x, y, width, BAR, paint.0));
        }
    }

    fn label(&mut self, name: &str) {
        self.labels
            .append(text(LEFT - 8, self.y + 9, name, FAINT).set("text-anchor", "end"));
    }

    fn finish(self, run: &Run) -> Document {
        let (bottom, height) = (self.y, self.y + 34);
        let mut picture = Document::new()
            .set("viewBox", (0, 0, WIDTH, height))
            .set("width", WIDTH)
            .set("height", height)
            .set("font-family", "Helvetica, Arial, sans-serif")
            .set("font-size", 11)
            .add(rectangle(0, 0, WIDTH, height, "#fff"));
        let title = format!("{} on {}", run.name, run.profile);
        picture.append(
            text(16, 26, &title, INK)
                .set("font-size", 16)
                .set("font-weight", "bold"),
        );
        picture.append(text(16, 46, &subtitle(run), FAINT).set("font-size", 12));

        for span in &run.records.faults {
            let (x, width) = (self.x(span.began), self.x(span.healed) - self.x(span.began));
            let band = rectangle(x, TOP, width.max(2), bottom - TOP - GAP, FAULT.0);
            picture.append(band.set("fill-opacity", 0.22));
        }
        let step = self.axis_step();
        for time in (0..).map(|n| step * n).take_while(|&time| time <= self.end) {
            let (x, name) = (self.x(time), format_duration(time).to_string());
            picture.append(rectangle(x, TOP - 6, 1, bottom - TOP, GRID));
            picture.append(text(x, TOP - 12, &name, FAINT).set("text-anchor", "middle"));
        }
        let mut x = LEFT;
        for (colour, name) in [
            FAULT, SUCCEEDED, FAILED, GAVE_UP, DIALLING, OPEN, STATEMENT, DEAD,
        ] {
            picture.append(rectangle(x, bottom + 6, BAR, BAR, colour));
            picture.append(text(x + 15, bottom + 15, name, FAINT));
            x += 36 + 6 * name.len() as i64;
        }
        self.bars
            .into_iter()
            .fold(picture, Document::add)
            .add(self.labels)
    }

    fn axis_step(&self) -> Duration {
        let seconds = [
            1, 2, 5, 10, 30, 60, 120, 300, 600, 1_800, 3_600, 10_800, 21_600,
        ];
        let mut steps = seconds.into_iter().map(Duration::from_secs);
        steps
            .find(|&step| step * 12 >= self.end)
            .unwrap_or(Duration::from_secs(86_400))
    }
}

fn subtitle(run: &Run) -> String {
    let (requests, failed) = (run.records.workload().count(), run.records.failed());
    let recovery = run
        .verdict
        .requests_to_recover()
        .map(|n| format!(" Recovery at request {n}."));
    let (recovery, verdict) = (recovery.unwrap_or_default(), summary(&run.verdict));
    format!("Requests: {requests}, of which {failed} failed.{recovery} Verdict: {verdict}.")
}

/// Puts things that overlap into different lanes, as far as there are any.
struct Lanes {
    /// Where each lane's last thing ends.
    ends: Vec<i64>,
    most: usize,
}

impl Lanes {
    fn up_to(most: usize) -> Self {
        Self {
            ends: Vec::new(),
            most,
        }
    }

    fn take(&mut self, from: i64, to: i64) -> i64 {
        let free = self.ends.iter().position(|&end| end <= from);
        let lane = free.unwrap_or(self.ends.len()).min(self.most - 1);
        if lane == self.ends.len() {
            self.ends.push(0);
        }
        self.ends[lane] = self.ends[lane].max(to.max(from + 2));
        lane as i64
    }

    fn height(&self) -> i64 {
        self.ends.len().max(1) as i64 * LANE
    }
}

fn rectangle(x: i64, y: i64, width: i64, height: i64, colour: &str) -> Rectangle {
    let shape = Rectangle::new().set("x", x).set("y", y);
    shape
        .set("width", width)
        .set("height", height)
        .set("fill", colour)
}

fn text(x: i64, y: i64, content: &str, colour: &str) -> Text {
    Text::new(content)
        .set("x", x)
        .set("y", y)
        .set("fill", colour)
}
