//! Takes turns between the sides of a comparison, and prints its row.

use crate::rig;
use std::process::ExitCode;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Instant;

static HAS_MISSED: AtomicBool = AtomicBool::new(false);

#[derive(Clone, Copy)]
pub enum Unit {
    Seconds,
    Bytes,
    Plain(&'static str),
}

#[derive(Clone, Copy)]
pub enum Must {
    AtMost(f64),
    AtLeast(f64),
    Nothing,
}

pub fn seconds<T>(work: impl FnOnce() -> T) -> f64 {
    let start = Instant::now();
    work();
    start.elapsed().as_secs_f64()
}

/// `measure` is given a side, and returns one figure for each row. The result is by row, then side, then round.
/// A first round only fills caches, and the side that begins changes with each round.
pub fn interleave<const SIDES: usize, const ROWS: usize>(
    rounds: usize,
    mut measure: impl FnMut(usize) -> [f64; ROWS],
) -> [[Vec<f64>; SIDES]; ROWS] {
    let mut rows = [(); ROWS].map(|()| [(); SIDES].map(|()| Vec::new()));
    for round in 0..=rounds {
        for side in (round..round + SIDES).map(|turn| turn % SIDES) {
            let figures = measure(side);
            rows.iter_mut().zip(figures).filter(|_| round > 0).for_each(|(row, figure)| row[side].push(figure));
        }
    }
    rows
}

/// The least, the median and the most.
pub fn spread(figures: &[f64]) -> [f64; 3] {
    let mut sorted = figures.to_vec();
    sorted.sort_by(f64::total_cmp);
    [sorted[0], sorted[sorted.len() / 2], sorted[sorted.len() - 1]]
}

fn number(value: f64) -> String {
    let places = [100.0, 10.0, 1.0].iter().take_while(|step| value.abs() < **step).count().min(2);
    format!("{value:.places$}")
}

fn ratio(value: f64) -> String {
    if value > 0.0 && value < 0.25 { format!("1/{}", number(1.0 / value)) } else { number(value) }
}

impl Unit {
    fn show(self, value: f64) -> String {
        match self {
            Self::Seconds if value < 1e-3 => format!("{} µs", number(value * 1e6)),
            Self::Seconds if value < 1.0 => format!("{} ms", number(value * 1e3)),
            Self::Seconds => format!("{} s", number(value)),
            Self::Bytes => format!("{} MiB", number(value / f64::from(1 << 20))),
            Self::Plain(name) => format!("{}{name}", number(value)),
        }
    }
}

impl Must {
    /// The last two cells of a row.
    fn judge(self, [least, median, most]: [f64; 3], show: impl Fn(f64) -> String) -> String {
        let (bound, is_met, is_near) = match self {
            Self::AtMost(bound) => (format!("≤ {}", show(bound)), median <= bound, least <= bound && most > bound),
            Self::AtLeast(bound) => (format!("≥ {}", show(bound)), median >= bound, most >= bound && least < bound),
            Self::Nothing => return " | ".into(),
        };
        HAS_MISSED.fetch_or(!is_met, Relaxed);
        let verdict = if is_met { "met" } else { "**missed**" };
        let doubt = if is_near { ", within the spread" } else { "" };
        format!("{bound} | {verdict}{doubt}")
    }
}

/// Marks work that a guest does, if guests are emulated.
pub fn in_guest(work: &str) -> String {
    format!("{work}{}", if rig::is_emulated() { " †" } else { "" })
}

pub fn heading() {
    let read = |path| std::fs::read_to_string(path).unwrap();
    let info = read("/proc/cpuinfo");
    let model = info.lines().find_map(|line| line.strip_prefix("model name")?.split_once(": ")).unwrap_or_default().1;
    let cores = std::thread::available_parallelism().unwrap();
    let kernel = read("/proc/sys/kernel/osrelease");
    println!("{model}, {cores} cores, Linux {}, backend {}. † is emulated.\n", kernel.trim(), rig::backend());
    println!("| Work | sbx | Compared with | Ratio (min to max) | Target | Result |\n|---|---|---|---|---|---|");
}

/// The ratio is taken round by round.
pub fn compare(work: &str, ours: &[f64], (peer, theirs): (&str, &[f64]), unit: Unit, must: Must) {
    let ratios = spread(&Vec::from_iter(ours.iter().zip(theirs).map(|(ours, theirs)| ours / theirs)));
    let ([ours, theirs], [least, median, most]) =
        ([ours, theirs].map(|all| unit.show(spread(all)[1])), ratios.map(ratio));
    println!("| {work} | {ours} | {peer}: {theirs} | {median} ({least} to {most}) | {} |", must.judge(ratios, ratio));
}

/// For a bound that holds for every one of `figures`.
pub fn state(work: &str, figures: &[f64], unit: Unit, must: Must) {
    let most = spread(figures)[2];
    println!("| {work} | {} | | | {} |", unit.show(most), must.judge([most; 3], |value| unit.show(value)));
}

pub fn note_miss() {
    HAS_MISSED.store(true, Relaxed);
}

pub fn outcome() -> ExitCode {
    u8::from(HAS_MISSED.load(Relaxed)).into()
}
