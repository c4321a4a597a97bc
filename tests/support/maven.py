"""Java libraries from Maven, and small drivers compiled against them.

    client = resolve("com.rabbitmq:amqp-client:5.21.0", "org.slf4j:slf4j-nop:1.7.36")
    driver = compile_driver(client, Path(__file__).with_name("Publish.java"))
    subprocess.run(java_command(driver, "Publish", "localhost", port), check=True)

Results are kept under the user's cache folder, named after their inputs and made under a file lock, so parallel test
workers share one download and one compilation.
"""

import hashlib
import os
import subprocess
from pathlib import Path

from filelock import FileLock

CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "qmesh-tests" / "java"
QUICK_START = ("-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-XX:-UsePerfData")

_BUILD_CLASSPATH = "org.apache.maven.plugins:maven-dependency-plugin:3.6.1:build-classpath"
_POM = """<project xmlns="http://maven.apache.org/POM/4.0.0">
  <modelVersion>4.0.0</modelVersion>
  <groupId>qmesh</groupId><artifactId>peer</artifactId><version>0</version>
  <dependencies>{}</dependencies>
</project>
"""
_DEPENDENCY = "<dependency><groupId>{}</groupId><artifactId>{}</artifactId><version>{}</version></dependency>"


def resolve(*coordinates):
    """The classpath (a list of paths) of the `group:artifact:version` coordinates and all they need at run time."""
    folder = _cache_folder("classpath", *(each.encode() for each in coordinates))
    listing = folder / "classpath.txt"
    with FileLock(folder / "lock"):
        if not listing.exists() or not all(jar.exists() for jar in _read_classpath(listing)):
            pom = folder / "pom.xml"
            pom.write_text(_POM.format("".join(_DEPENDENCY.format(*each.split(":")) for each in coordinates)))
            # Two Mavens that download into one local repository can corrupt it.
            with FileLock(CACHE / "maven.lock"):
                _run("mvn", "-B", "-q", "-f", pom, _BUILD_CLASSPATH, f"-Dmdep.outputFile={listing}")
        return _read_classpath(listing)


def compile_driver(classpath, *sources):
    """Compile Java source files against `classpath`, and return it with their classes in front."""
    folder = _cache_folder("classes", _joined(classpath).encode(), *(Path(each).read_bytes() for each in sources))
    compiled = folder / "compiled"
    with FileLock(folder / "lock"):
        if not compiled.exists():
            quick_start = (f"-J{option}" for option in QUICK_START)
            options = ("-proc:none", "-encoding", "UTF-8", "-cp", _joined(classpath), "-d", folder)
            _run("javac", *quick_start, *options, *sources)
            compiled.touch()
    return [folder, *classpath]


def java_command(classpath, main_class, *arguments, heap="256m", properties=None, options=QUICK_START):
    """The command line that runs `main_class`. Benchmarks pass `options=()` to get the optimising compiler."""
    defines = (f"-D{name}={value}" for name, value in (properties or {}).items())
    return ["java", f"-Xmx{heap}", *options, *defines, "-cp", _joined(classpath), main_class, *map(str, arguments)]


def _cache_folder(kind, *inputs):
    folder = CACHE / f"{kind}-{hashlib.sha256(b'|'.join(inputs)).hexdigest()[:16]}"
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def _read_classpath(listing):
    return [Path(jar) for jar in listing.read_text().strip().split(os.pathsep)]


def _joined(classpath):
    return os.pathsep.join(map(str, classpath))


def _run(*command):
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=900)
    if done.returncode:
        raise RuntimeError(f"{command[0]} failed with status {done.returncode}:\n{done.stdout}")
