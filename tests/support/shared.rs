//! Two ways for several tests to use one sandbox. Either starts it on first use, and a test passes alone or in any order.
//!
//! A sandbox that is still there when the test program ends is removed by its rig's clean-up process.

use std::cell::RefCell;
use std::sync::{Mutex, MutexGuard, Once, OnceLock, PoisonError};

thread_local! {
    static LAST_PANIC: RefCell<String> = const { RefCell::new(String::new()) };
}

/// Runs `work` in a thread called `name`. The error is its panic's location and message.
fn catch<T: Send>(name: &str, work: impl FnOnce() -> T + Send) -> Result<T, String> {
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let default_hook = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            LAST_PANIC.set(panic.to_string());
            default_hook(panic);
        }));
    });
    let caught = || std::panic::catch_unwind(std::panic::AssertUnwindSafe(work)).map_err(|_| LAST_PANIC.take());
    std::thread::scope(|scope| {
        std::thread::Builder::new().name(name.into()).spawn_scoped(scope, caught).unwrap().join().unwrap()
    })
}

/// A fixture for tests that do not depend on each other. They take turns.
pub struct Shared<T> {
    start: fn() -> T,
    fixture: OnceLock<Result<Mutex<T>, String>>,
}

impl<T: Send> Shared<T> {
    pub const fn new(start: fn() -> T) -> Self {
        Self { start, fixture: OnceLock::new() }
    }

    #[track_caller]
    pub fn lock(&self) -> MutexGuard<'_, T> {
        match self.fixture.get_or_init(|| catch(&super::rig::test_name(), self.start).map(Mutex::new)) {
            // One test's failure is no reason to fail the next.
            Ok(fixture) => fixture.lock().unwrap_or_else(PoisonError::into_inner),
            Err(panic) => panic!("the shared sandbox did not start: it {panic}"),
        }
    }
}

pub type Step<T> = (&'static str, fn(&mut T));

/// Steps that each build on the state that the last one left. See [`scenario!`].
pub struct Scenario<T: 'static> {
    set_up: fn() -> T,
    steps: &'static [Step<T>],
    record: Mutex<Record<T>>,
}

struct Record<T> {
    /// Absent before the first step, and after the last.
    fixture: Option<Result<T, String>>,
    outcomes: Vec<Result<(), String>>,
}

impl<T: Send> Scenario<T> {
    pub const fn new(set_up: fn() -> T, steps: &'static [Step<T>]) -> Self {
        Self { set_up, steps, record: Mutex::new(Record { fixture: None, outcomes: Vec::new() }) }
    }

    /// Runs the steps up to `name` that have not run yet, and fails if that one failed.
    #[track_caller]
    pub fn check(&self, module: &str, name: &str) {
        let index = self.steps.iter().position(|(step, _)| *step == name).unwrap();
        let module = module.split_once("::").map_or(module, |(_program, rest)| rest);
        let mut record = self.record.lock().unwrap_or_else(PoisonError::into_inner);
        while record.outcomes.len() <= index {
            let (name, step) = self.steps[record.outcomes.len()];
            let outcome = match record.fixture.get_or_insert_with(|| catch(module, self.set_up)) {
                Ok(fixture) => catch(&format!("{module}::{name}"), || step(fixture)),
                Err(panic) => Err(format!("did not run, since the set-up {panic}")),
            };
            record.outcomes.push(outcome);
        }
        if record.outcomes.len() == self.steps.len() {
            record.fixture = None;
        }
        if let Err(panic) = &record.outcomes[index] {
            match record.outcomes[..index].iter().position(Result::is_err) {
                Some(first) => {
                    panic!("the earlier step {} failed, so look there first. This one {panic}", self.steps[first].0)
                }
                None => panic!("this step {panic}"),
            }
        }
    }
}

/// `scenario!(NAME, set_up -> Fixture, [first, second])` makes the tests `NAME::first` and `NAME::second` of those functions.
///
/// The steps run once, in the listed order, on what `set_up` returns. Each test reports the outcome of its own step.
#[allow(unused_macros, reason = "the benchmark has no tests")]
macro_rules! scenario {
    ($name:ident, $($set_up:ident)::+ -> $fixture:ty, [$($step:ident),+ $(,)?]) => {
        mod $name {
            use super::*;

            static SCENARIO: $crate::support::shared::Scenario<$fixture> = $crate::support::shared::Scenario::new(
                $($set_up)::+,
                &[$((stringify!($step), |fixture| super::$step(fixture))),+],
            );

            $(#[test]
            fn $step() {
                SCENARIO.check(module_path!(), stringify!($step));
            })+
        }
    };
}

#[allow(unused_imports, reason = "the benchmark has no tests")]
pub(crate) use scenario;
