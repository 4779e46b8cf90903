//! The two ways to say which buffers are needed when: steps, or a graph of tasks.

use std::ops::Range;
use std::time::Duration;

use crate::input::{BufferId, MAX_GRAPH_LEN, Shape, Task, TaskId};
use crate::{Plan, PlanError, check, solve};

/// Buffers that, stacked one upon another, leave the solver's sums far from overflow.
#[derive(Clone, Debug, Default)]
struct Shapes {
    list: Vec<Shape>,
    stacked_bytes: u64,
}

impl Shapes {
    fn push(&mut self, size: u64, alignment: u64) -> Result<BufferId, PlanError> {
        if alignment == 0 {
            return Err(PlanError::ZeroAlignment);
        }
        let stacked_bytes = self.stacked_bytes.saturating_add(size).saturating_add(alignment);
        if stacked_bytes > 1 << 62 {
            return Err(PlanError::TooManyBytes);
        }
        self.stacked_bytes = stacked_bytes;
        self.list.push(Shape { size, alignment });
        Ok(BufferId(self.list.len() - 1))
    }

    fn plan(&self, solution: solve::Solution, peak_bytes: u64) -> Plan {
        let solve::Solution { offsets, lower_bound_bytes } = solution;
        Plan { shapes: self.list.clone(), offsets, peak_bytes, lower_bound_bytes }
    }
}

/// Buffers that are each needed over a range of steps.
#[derive(Clone, Debug, Default)]
pub struct Lifetimes {
    shapes: Shapes,
    steps: Vec<Range<u64>>,
}

impl Lifetimes {
    /// No buffers yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a buffer of `size` bytes that is live over `steps`, at a multiple of `alignment`.
    ///
    /// # Errors
    /// If `steps` is empty, `alignment` is zero, or all buffers together would exceed 2^62 bytes.
    pub fn add(
        &mut self,
        steps: Range<u64>,
        size: u64,
        alignment: u64,
    ) -> Result<BufferId, PlanError> {
        if steps.is_empty() {
            return Err(PlanError::EmptyLifetime { lower: steps.start, upper: steps.end });
        }
        let id = self.shapes.push(size, alignment)?;
        self.steps.push(steps);
        Ok(id)
    }

    /// The best plan found within `time_limit`, on the calling thread.
    ///
    /// It returns as soon as no better plan can exist, or a very large problem stops gaining. Even
    /// with no time at all it makes and checks one plan, which costs O(n log n).
    ///
    /// # Errors
    /// Only if [`check`](Self::check) rejects the solver's offsets, which would be a bug.
    pub fn solve(&self, time_limit: Duration) -> Result<Plan, PlanError> {
        let solution = solve::lifetimes(&self.shapes.list, &self.steps, time_limit);
        let peak_bytes = self.check(&solution.offsets)?;
        Ok(self.shapes.plan(solution, peak_bytes))
    }

    /// Checks offsets from any source, one for each buffer in order, and returns their peak.
    ///
    /// # Errors
    /// If a buffer is misaligned, or shares bytes with one that is live at the same step.
    pub fn check(&self, offsets: &[u64]) -> Result<u64, PlanError> {
        check::lifetimes(&self.shapes.list, &self.steps, offsets)
    }
}

/// Tasks, the order between them, and the buffers that each uses.
///
/// Tasks with no order between them may run at once. So two buffers share bytes only if every task
/// that uses one comes before every task that uses the other, and the plan holds for any schedule.
///
/// ```
/// use std::time::Duration;
/// # use vmpool_plan::TaskGraph;
///
/// let mut graph = TaskGraph::new();
/// let (left, right) = (graph.buffer(100, 1)?, graph.buffer(200, 1)?);
/// let joined = graph.buffer(250, 1)?;
/// let scans = [graph.task(&[], &[left])?, graph.task(&[], &[right])?];
/// graph.task(&scans, &[joined])?;
///
/// // The scans may run at once, and the last task takes over their bytes.
/// assert_eq!(graph.solve(Duration::from_secs(1))?.peak_bytes(), 300);
/// # Ok::<(), vmpool_plan::PlanError>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct TaskGraph {
    shapes: Shapes,
    tasks: Vec<Task>,
}

impl TaskGraph {
    /// The most tasks, and the most buffers, in a graph: solving keeps a bit for each pair.
    pub const MAX_LEN: usize = MAX_GRAPH_LEN;

    /// No tasks and no buffers yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a buffer of `size` bytes at a multiple of `alignment`.
    ///
    /// # Errors
    /// If the graph is full, `alignment` is zero, or all buffers together would exceed 2^62 bytes.
    pub fn buffer(&mut self, size: u64, alignment: u64) -> Result<BufferId, PlanError> {
        if self.shapes.list.len() == Self::MAX_LEN {
            return Err(PlanError::GraphFull);
        }
        self.shapes.push(size, alignment)
    }

    /// Adds a task that starts once all of `after` have ended, and reads or writes `uses`.
    ///
    /// A task can only follow tasks that were added before it, so no cycle can form.
    ///
    /// # Errors
    /// If the graph is full, or has no such task or buffer.
    pub fn task(&mut self, after: &[TaskId], uses: &[BufferId]) -> Result<TaskId, PlanError> {
        if self.tasks.len() == Self::MAX_LEN {
            return Err(PlanError::GraphFull);
        }
        if let Some(&task) = after.iter().find(|task| task.0 >= self.tasks.len()) {
            return Err(PlanError::UnknownTask(task));
        }
        if let Some(&buffer) = uses.iter().find(|buffer| buffer.0 >= self.shapes.list.len()) {
            return Err(PlanError::UnknownBuffer(buffer));
        }
        self.tasks.push(Task {
            after: after.iter().map(|task| task.0).collect(),
            uses: uses.iter().map(|buffer| buffer.0).collect(),
        });
        Ok(TaskId(self.tasks.len() - 1))
    }

    /// The best plan found within `time_limit`, on the calling thread.
    ///
    /// It returns as soon as it reaches the lower bound or stops gaining. Even with no time at all
    /// it makes and checks one plan, which costs O(n²), and the lower bound may then be weaker.
    ///
    /// # Errors
    /// If no task uses one of the buffers.
    pub fn solve(&self, time_limit: Duration) -> Result<Plan, PlanError> {
        let solution = solve::graph(&self.shapes.list, &self.tasks, &self.users()?, time_limit);
        let peak_bytes = self.check(&solution.offsets)?;
        Ok(self.shapes.plan(solution, peak_bytes))
    }

    /// Checks offsets from any source, one for each buffer in order, and returns their peak.
    ///
    /// # Errors
    /// If a buffer is unused or misaligned, or shares bytes with one that some schedule has live at
    /// the same time.
    pub fn check(&self, offsets: &[u64]) -> Result<u64, PlanError> {
        check::graph(&self.shapes.list, &self.tasks, &self.users()?, offsets)
    }

    /// For each buffer, the tasks that use it: at least one, in rising order.
    fn users(&self) -> Result<Vec<Vec<usize>>, PlanError> {
        let mut users = vec![Vec::new(); self.shapes.list.len()];
        for (index, task) in self.tasks.iter().enumerate() {
            task.uses.iter().for_each(|&buffer| users[buffer].push(index));
        }
        match users.iter().position(Vec::is_empty) {
            Some(buffer) => Err(PlanError::UnusedBuffer(BufferId(buffer))),
            None => Ok(users),
        }
    }
}
