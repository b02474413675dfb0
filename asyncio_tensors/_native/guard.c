#include "guard.h"

#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <unistd.h>

static pthread_once_t once = PTHREAD_ONCE_INIT;
static pthread_key_t landing;   /* the jump buffer of a thread that is inside a guard */
static pthread_key_t passed_on; /* the address of a thread's last fault that was not ours */
static atomic_flag installing = ATOMIC_FLAG_INIT;
static struct sigaction displaced;

/* Whether a read raised it, rather than `kill` or `raise`. */
static bool is_fault(const siginfo_t *info) {
    return info->si_code > 0 && info->si_code != SI_USER;
}

static void pass_on(int number, siginfo_t *info, void *context) {
    /* The other handler may have displaced ours in its day, and hand the signal back. Or it may
       return without mending the fault. Either brings it here twice, and ends the process. */
    bool fault = is_fault(info);
    void *last = pthread_getspecific(passed_on);
    void *mark = fault ? (char *)info->si_addr + 1 : (void *)&displaced;
    bool again = last && (last == mark || !fault);
    if (!fault && displaced.sa_handler == SIG_IGN) {
        return;
    }
    if (again || displaced.sa_handler == SIG_DFL || displaced.sa_handler == SIG_IGN) {
        sigaction(number, &(struct sigaction){.sa_handler = SIG_DFL}, NULL);
        (void)raise(number);
        return;
    }
    pthread_setspecific(passed_on, mark);
    if (displaced.sa_flags & SA_SIGINFO) {
        displaced.sa_sigaction(number, info, context);
    } else {
        displaced.sa_handler(number);
    }
    pthread_setspecific(passed_on, fault ? mark : NULL);
}

static void on_sigbus(int number, siginfo_t *info, void *context) {
    sigjmp_buf *jump = pthread_getspecific(landing);
    /* A handler that has just displaced ours may hand a fault back with `raise`. */
    if (jump && (is_fault(info) || (info->si_code != SI_USER && info->si_pid == getpid()))) {
        siglongjmp(*jump, 1);
    }
    pass_on(number, info, context);
}

static void unlock_in_child(void) { atomic_flag_clear(&installing); }

static void set_up(void) {
    pthread_key_create(&landing, NULL);
    pthread_key_create(&passed_on, NULL);
    pthread_atfork(NULL, NULL, unlock_in_child);
}

static bool installed(struct sigaction *current) {
    sigaction(SIGBUS, NULL, current);
    return current->sa_sigaction == on_sigbus;
}

/* faulthandler and torch install handlers too, at any time, so this is checked for each guard. */
static void install(void) {
    struct sigaction current;
    while (!installed(&current)) {
        if (!atomic_flag_test_and_set(&installing)) {
            if (!installed(&current)) {
                displaced = current;
                struct sigaction ours = {.sa_sigaction = on_sigbus,
                                         .sa_flags = SA_SIGINFO | SA_NODEFER | SA_ONSTACK};
                sigaction(SIGBUS, &ours, NULL);
            }
            atomic_flag_clear(&installing);
        }
    }
}

bool at_guarded(void (*read)(void *argument), void *argument) {
    pthread_once(&once, set_up);
    install();
    sigjmp_buf jump;
    if (sigsetjmp(jump, 1)) {
        pthread_setspecific(landing, NULL);
        return false;
    }
    pthread_setspecific(landing, &jump);
    read(argument);
    pthread_setspecific(landing, NULL);
    return true;
}
