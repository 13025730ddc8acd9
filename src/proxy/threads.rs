//! The threads that serve connections, so that no terminal or command waits behind TLS or a download.
//!
//! Each has a runtime of its own, which keeps all of one connection's tasks on one core. None starts until it is needed.

use futures_util::future::{BoxFuture, join_all};
use sbx_base::sync::lock;
use std::io;
use std::sync::{Arc, Mutex};
use tokio::sync::{mpsc, oneshot};

/// More would only outrun the one channel.
const MAX_THREADS: usize = 8;

type Task = BoxFuture<'static, ()>;

pub struct Threads {
    limit: fn() -> usize,
    /// Absent once they have been stopped.
    running: Mutex<Option<Vec<Thread>>>,
}

/// The thread ends when this is dropped.
struct Thread {
    tasks: mpsc::UnboundedSender<Task>,
    /// Each of its unfinished tasks has a clone.
    load: Arc<()>,
    /// Nothing is sent: the sender's drop is the signal.
    ended: oneshot::Receiver<()>,
}

impl Thread {
    fn start() -> io::Result<Self> {
        let (tasks, queue) = mpsc::unbounded_channel();
        let (alive, ended) = oneshot::channel();
        std::thread::Builder::new().name("proxy".into()).spawn(move || {
            if let Err(error) = run(queue) {
                tracing::warn!("cannot start a runtime for the guest's connections: {error}");
            }
            drop(alive);
        })?;
        Ok(Self { tasks, load: Arc::default(), ended })
    }

    fn load(&self) -> usize {
        Arc::strong_count(&self.load) - 1
    }
}

fn run(mut queue: mpsc::UnboundedReceiver<Task>) -> io::Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    runtime.block_on(async {
        while let Some(task) = queue.recv().await {
            tokio::spawn(task);
        }
    });
    // A DNS lookup may never return.
    runtime.shutdown_background();
    Ok(())
}

/// One core is left for the guest and the terminals.
fn by_cores() -> usize {
    static LIMIT: std::sync::OnceLock<usize> = std::sync::OnceLock::new();
    *LIMIT
        .get_or_init(|| std::thread::available_parallelism().map_or(1, |cores| (cores.get() - 1).clamp(1, MAX_THREADS)))
}

impl Default for Threads {
    fn default() -> Self {
        Self::new(by_cores)
    }
}

impl Threads {
    fn new(limit: fn() -> usize) -> Self {
        Self { limit, running: Some(Vec::new()).into() }
    }

    /// Runs it on the thread that has the fewest. It is dropped if there is none.
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        let mut running = lock(&self.running);
        let Some(threads) = running.as_mut() else { return };
        threads.retain(|thread| !thread.tasks.is_closed());
        if threads.len() < (self.limit)() && threads.iter().all(|thread| thread.load() > 0) {
            match Thread::start() {
                Ok(thread) => threads.push(thread),
                Err(error) => tracing::warn!("cannot start a thread for the guest's connections: {error}"),
            }
        }
        if let Some(thread) = threads.iter().min_by_key(|thread| thread.load()) {
            let load = thread.load.clone();
            let counted = async move {
                task.await;
                drop(load);
            };
            // A thread that has ended has logged why.
            let _ = thread.tasks.send(Box::pin(counted));
        }
    }

    /// Returns once each has run the tasks that are ready now.
    pub async fn catch_up(&self) {
        let ask = |thread: &Thread| {
            let (waiting, done) = oneshot::channel::<()>();
            // If the thread has ended, the task is dropped, which is the same signal.
            let _ = thread.tasks.send(Box::pin(async move {
                tokio::task::yield_now().await;
                drop(waiting);
            }));
            done
        };
        let answers = Vec::from_iter(lock(&self.running).iter().flatten().map(ask));
        join_all(answers).await;
    }

    /// Returns once every task has been dropped. None runs afterwards.
    pub async fn stop(&self) {
        let threads = lock(&self.running).take().unwrap_or_default();
        join_all(Vec::from_iter(threads.into_iter().map(|thread| thread.ended))).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::collections::HashSet;
    use std::thread::ThreadId;

    /// The thread of a new task that never ends, and keeps `kept`.
    async fn occupy(threads: &Threads, kept: impl Send + 'static) -> Option<ThreadId> {
        let (tell, told) = oneshot::channel();
        threads.spawn(async move {
            let _kept = kept;
            tell.send(std::thread::current().id()).unwrap();
            std::future::pending().await
        });
        told.await.ok()
    }

    #[tokio::test]
    async fn a_thread_starts_only_when_the_others_are_busy_and_only_up_to_the_limit() {
        let threads = Threads::new(|| 3);
        let count = || lock(&threads.running).iter().flatten().count();
        assert_eq!(count(), 0);
        for _ in 0..5 {
            threads.spawn(async {});
            threads.catch_up().await;
        }
        assert_eq!(count(), 1);
        let mut used = HashSet::from([std::thread::current().id()]);
        for _ in 0..6 {
            used.extend(occupy(&threads, ()).await);
        }
        assert_eq!((count(), used.len()), (3, 4));
    }

    #[tokio::test]
    async fn nothing_runs_after_a_stop() {
        let threads = Threads::new(|| 2);
        let kept = Arc::new(());
        for _ in 0..3 {
            assert!(occupy(&threads, kept.clone()).await.is_some());
        }
        threads.stop().await;
        assert_eq!((Arc::strong_count(&kept), occupy(&threads, ()).await), (1, None));
    }
}
