/* `enter PID CGROUP... -- COMMAND...`: run a command beside a machine's first process.
 *
 * It is in C because the scenarios run it many thousands of times, and Python takes 20 ms to start.
 * confinement.h is generated from kernel.py, so the limits are those of the machine's own processes.
 */
#define _GNU_SOURCE
#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "confinement.h"

#define COUNT(array) (sizeof(array) / sizeof((array)[0]))

static const int FORWARDED[] = {SIGHUP, SIGINT, SIGQUIT, SIGTERM};
/* The mount namespace is last, since it takes the host's /proc out of reach. */
static const char *const NAMESPACES[] = {"cgroup", "ipc", "net", "uts", "mnt"};
static pid_t child;

static void check(int result, const char *what) {
    if (result < 0) err(1, "%s", what);
}

static void join_namespace(const char *pid, const char *kind) {
    char path[64];
    snprintf(path, sizeof path, "/proc/%s/ns/%s", pid, kind);
    int namespace = open(path, O_RDONLY | O_CLOEXEC);
    check(namespace, path);
    check(setns(namespace, 0), path);
    close(namespace);
}

static int try_cgroup(const char *group) {
    char path[4096];
    snprintf(path, sizeof path, "%s/cgroup.procs", group);
    int members = open(path, O_WRONLY | O_CLOEXEC);
    if (members < 0) return -1;
    int written = write(members, "0", 1);
    close(members);
    return written;
}

static void join_cgroup(char *group) {
    if (try_cgroup(group) >= 0) return;
    /* On v1, systemd moves up a level when its last unit stops using a controller. */
    char *last = strrchr(group, '/');
    if (!last || strcmp(last, "/init.scope") != 0 || access(group, F_OK) == 0) err(1, "%s", group);
    *last = '\0';
    check(try_cgroup(group), group);
}

static void confine(void) {
    struct sock_fprog filter = {COUNT(SECCOMP_FILTER), (struct sock_filter *)SECCOMP_FILTER};
    check(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter), "seccomp");
    for (size_t i = 0; i < COUNT(DROPPED_CAPABILITIES); i++)
        check(prctl(PR_CAPBSET_DROP, DROPPED_CAPABILITIES[i]), "drop a capability");
}

static void become(const char *pid, char **groups, char **command) {
    check(prctl(PR_SET_PDEATHSIG, (unsigned long)SIGKILL), "prctl");
    for (; *groups; groups++) join_cgroup(*groups);
    for (size_t i = 0; i < COUNT(NAMESPACES); i++) join_namespace(pid, NAMESPACES[i]);
    check(chdir("/root"), "/root");
    confine();

    for (size_t i = 0; i < COUNT(FORWARDED); i++) signal(FORWARDED[i], SIG_DFL);
    /* A Python parent ignores these two, which a command would inherit. */
    signal(SIGPIPE, SIG_DFL);
    signal(SIGXFSZ, SIG_DFL);
    sigset_t none;
    sigemptyset(&none);
    sigprocmask(SIG_SETMASK, &none, NULL);
    umask(022);
    char *no_environment[] = {NULL};
    execve(command[0], command, no_environment);
    err(1, "%s", command[0]);
}

static void forward(int number) { kill(child, number); }

int main(int count, char **arguments) {
    int split = 2;
    while (split < count && strcmp(arguments[split], "--") != 0) split++;
    if (split + 1 >= count) errx(2, "usage: enter PID CGROUP... -- COMMAND...");
    arguments[split] = NULL;

    sigset_t forwarded;
    sigemptyset(&forwarded);
    for (size_t i = 0; i < COUNT(FORWARDED); i++) sigaddset(&forwarded, FORWARDED[i]);
    sigprocmask(SIG_BLOCK, &forwarded, NULL);

    join_namespace(arguments[1], "pid");
    check(child = fork(), "fork");
    if (child == 0) become(arguments[1], arguments + 2, arguments + split + 1);

    for (size_t i = 0; i < COUNT(FORWARDED); i++) signal(FORWARDED[i], forward);
    sigprocmask(SIG_UNBLOCK, &forwarded, NULL);
    int status;
    while (waitpid(child, &status, 0) < 0)
        if (errno != EINTR) err(1, "wait");
    return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
}
