//! The source's shape: each layer uses only those above it in the table of `docs/design.md`, and no
//! folder's files form a circle.
//!
//! It reads the paths that start with `crate`, `super`, `self` or a child module. Comments and test
//! modules do not count, and a re-exported item counts for the file that defines it.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::fs;

/// The crates that are checked for circles.
const CRATES: [&str; 10] = [
    "src",
    "capi/src",
    "cli/src",
    "crates/lock/src",
    "crates/plan/src",
    "crates/settings/src",
    "crates/preload/src",
    "python/extension/src",
    "sys/src",
    "tests/imitation-driver/src",
];

/// The names from the crate's root down to a module or an item.
type Path = Vec<String>;

#[derive(Default)]
struct Module {
    /// What its code refers to. Only passing on a child's item is not a use of it.
    uses: Vec<Path>,
    /// The names that its `use` lines bring in, which other modules may import from it.
    imports: BTreeMap<String, Path>,
}

/// Words, `::` and single marks, without comments and test modules.
fn tokens(source: &str) -> Vec<String> {
    let (mut lines, mut tokens) = (source.lines().peekable(), Vec::new());
    while let Some(line) = lines.next() {
        if line == "#[cfg(test)]"
            && let Some(header) = lines.next_if(|next| next.contains("mod "))
        {
            if header.ends_with('{') {
                lines.find(|&line| line == "}");
            }
            continue;
        }
        let code = line.split("//").next().unwrap().replace("::", " :: ");
        let is_word = |c: char| c.is_alphanumeric() || "_:".contains(c);
        let space_out = |c| if is_word(c) { String::from(c) } else { format!(" {c} ") };
        let spaced: String = code.chars().map(space_out).collect();
        tokens.extend(spaced.split_whitespace().map(String::from));
    }
    tokens
}

/// Reads `a::{b, c::d as e}` off the front of `rest`, as each path with the name that it gets.
fn read_tree(rest: &mut &[String], mut path: Path) -> Vec<(String, Path)> {
    while let Some(token) = rest.split_off_first() {
        match token.as_str() {
            "{" => {
                let mut found = Vec::new();
                while rest[0] != "}" {
                    found.extend(read_tree(rest, path.clone()));
                    *rest = &rest[usize::from(rest[0] == ",")..];
                }
                *rest = &rest[1..];
                return found;
            }
            "crate" => path.clear(),
            "super" => _ = path.pop(),
            "self" => {}
            name => path.push(name.into()),
        }
        match *rest {
            [next, after @ ..] if next == "::" => *rest = after,
            [next, name, after @ ..] if next == "as" => {
                *rest = after;
                return vec![(name.clone(), path)];
            }
            _ => break,
        }
    }
    vec![(path.last().cloned().unwrap_or_default(), path)]
}

/// The name in `mod name;`.
fn declared(three: &[String]) -> Option<&str> {
    (three[0] == "mod" && three[2] == ";").then_some(&three[1])
}

/// Reads the module `at` of the crate in `root`, and all that it declares.
fn read_module(root: &str, at: Path, modules: &mut BTreeMap<Path, Module>) {
    let stem = format!("{}/{root}/{}", env!("CARGO_MANIFEST_DIR"), at.join("/"));
    let read = |end| fs::read_to_string(format!("{stem}{end}")).ok();
    let tokens = tokens(&[".rs", "/mod.rs", "lib.rs"].into_iter().find_map(read).expect(&stem));
    let children: Vec<&str> = tokens.windows(3).filter_map(declared).collect();

    let (mut module, mut rest) = (Module::default(), &tokens[..]);
    while let [first, second, ..] = rest {
        let before = &tokens[..tokens.len() - rest.len()];
        let follows = |word: &str| before.last().is_some_and(|last| last == word);
        let is_local = ["crate", "super", "self"].iter().chain(&children).any(|it| it == first);
        if !is_local || second != "::" || follows("::") || follows("in") {
            rest = &rest[1..];
            continue;
        }
        for (name, path) in read_tree(&mut rest, at.clone()) {
            let mentions = tokens.iter().filter(|&token| *token == name).count();
            if !(follows("use") && path.starts_with(&at) && mentions == 1) {
                module.uses.push(path.clone());
            }
            if follows("use") {
                module.imports.insert(name, path);
            }
        }
    }
    // A module with a `#[path]` is another crate's, and is checked there.
    let borrowed: Vec<_> = (0..tokens.len())
        .filter(|&start| tokens[start..].iter().take(3).eq(["#", "[", "path"]))
        .filter_map(|start| tokens[start..].windows(3).find_map(declared))
        .collect();
    for child in children {
        let at = [&at[..], &[child.into()]].concat();
        match borrowed.contains(&child) {
            true => _ = modules.insert(at, Module::default()),
            false => read_module(root, at, modules),
        }
    }
    modules.insert(at, module);
}

/// The module that defines what `path` names.
fn definer(path: &[String], modules: &BTreeMap<Path, Module>) -> Path {
    let depth = (0..=path.len()).rfind(|&depth| modules.contains_key(&path[..depth])).unwrap();
    match path.get(depth).and_then(|name| modules[&path[..depth]].imports.get(name)) {
        Some(source) if source != path => definer(source, modules),
        _ => path[..depth].to_vec(),
    }
}

/// Each module of the crate in `root`, paired with each other module that it uses.
fn uses(root: &str) -> BTreeSet<(Path, Path)> {
    let mut modules = BTreeMap::new();
    read_module(root, Path::new(), &mut modules);
    let paths = modules.iter().flat_map(|(at, it)| it.uses.iter().map(move |path| (at, path)));
    let pairs = paths.map(|(at, path)| (at.clone(), definer(path, &modules)));
    pairs.filter(|(user, used)| user != used).collect()
}

/// The shortest way from any node back to itself.
fn shortest_circle<'a>(edges: &BTreeSet<(&'a str, &'a str)>) -> Option<Vec<&'a str>> {
    let mut walks: VecDeque<_> = edges.iter().map(|&(from, to)| vec![from, to]).collect();
    let mut reached = edges.clone();
    while let Some(walk) = walks.pop_front() {
        let (start, end) = (walk[0], walk[walk.len() - 1]);
        if start == end {
            return Some(walk);
        }
        for &(_, next) in edges.iter().filter(|edge| edge.0 == end) {
            if reached.insert((start, next)) {
                walks.push_back([&walk[..], &[next]].concat());
            }
        }
    }
    None
}

/// The modules in the design page's table rows that start with `src/`, from the top down.
fn layers() -> Vec<&'static str> {
    let rows = include_str!("../docs/design.md").lines().filter(|row| row.starts_with("| `src/"));
    let quoted = rows.flat_map(|row| row.split('|').nth(1).unwrap().split('`').skip(1).step_by(2));
    quoted.filter_map(|name| name.trim_start_matches("src/").split(['/', '.']).next()).collect()
}

/// Every folder must be in the table. A single file that is not in it only has to be in no circle.
#[test]
fn a_layer_uses_only_those_above_it() {
    let layers = layers();
    let rank = |path: &Path| {
        let rank = layers.iter().position(|layer| Some(*layer) == path.first().map(String::as_str));
        assert!(rank.is_some() || path.len() < 2, "src/{} is not in docs/design.md", path[0]);
        rank
    };
    let upward: Vec<_> = (uses("src").iter())
        .filter(|(user, used)| rank(user).zip(rank(used)).is_some_and(|(user, used)| user < used))
        .map(|(user, used)| format!("{} uses {}", user.join("::"), used.join("::")))
        .collect();
    assert!(upward.is_empty(), "{upward:#?}");
}

#[test]
fn the_files_of_a_folder_form_no_circle() {
    let mut circles = Vec::new();
    for root in CRATES {
        let (uses, mut folders) = (uses(root), BTreeMap::<_, BTreeSet<_>>::new());
        for (user, used) in &uses {
            // In the folder that holds both, a subfolder counts as one file.
            let depth = user.iter().zip(used).take_while(|(a, b)| a == b).count();
            let [from, to] = [user, used].map(|path| path.get(depth).map_or("mod", String::as_str));
            folders.entry(user[..depth].join("/")).or_default().insert((from, to));
        }
        circles.extend(folders.iter().filter_map(|(folder, edges)| {
            Some(format!("{root}/{folder}: {}", shortest_circle(edges)?.join(" -> ")))
        }));
    }
    assert!(circles.is_empty(), "{circles:#?}");
}
