#include "guard.h"

#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <string.h>
#include <unistd.h>

enum { MOST_DISPLACED = 8 };

static pthread_once_t once = PTHREAD_ONCE_INIT;
static pthread_key_t landing; /* the jump buffer of a thread that is inside a guard */
static atomic_flag installing = ATOMIC_FLAG_INIT;
static struct sigaction displaced[MOST_DISPLACED];
static int displaced_count;

static void on_sigbus(const struct sigaction *next, int number, siginfo_t *info, void *context) {
    sigjmp_buf *jump = pthread_getspecific(landing);
    bool sent = info->si_code == SI_USER, fault = info->si_code > 0 && !sent;
    /* A handler that has just displaced ours may hand a fault back with `raise`. */
    if (jump && (fault || (!sent && info->si_pid == getpid()))) {
        siglongjmp(*jump, 1);
    }
    bool fatal = next->sa_handler == SIG_DFL || (next->sa_handler == SIG_IGN && fault);
    if (fatal || next->sa_flags & SA_RESETHAND) {
        sigaction(number, &(struct sigaction){.sa_handler = SIG_DFL}, NULL);
    }
    if (fatal) {
        (void)raise(number);
    } else if (next->sa_handler != SIG_IGN && next->sa_flags & SA_SIGINFO) {
        next->sa_sigaction(number, info, context);
    } else if (next->sa_handler != SIG_IGN) {
        next->sa_handler(number);
    }
}

/* A handler that ours displaces may have displaced ours in its day, and hand a signal back, or put
   ours back. So each is displaced by a function of its own, and the chain never forms a loop. */
#define HANDLER(n)                                                                                 \
    static void handler_##n(int number, siginfo_t *info, void *context) {                          \
        on_sigbus(displaced + (n), number, info, context);                                         \
    }
HANDLER(0)
HANDLER(1)
HANDLER(2)
HANDLER(3)
HANDLER(4)
HANDLER(5)
HANDLER(6)
HANDLER(7)
static void (*const handlers[MOST_DISPLACED])(int, siginfo_t *, void *) = {
    handler_0, handler_1, handler_2, handler_3, handler_4, handler_5, handler_6, handler_7};

static void unlock_in_child(void) { atomic_flag_clear(&installing); }

static void set_up(void) {
    pthread_key_create(&landing, NULL);
    pthread_atfork(NULL, NULL, unlock_in_child);
}

static bool installed(struct sigaction *current) {
    sigaction(SIGBUS, NULL, current);
    bool ours = false;
    for (int i = 0; i < MOST_DISPLACED; i++) {
        ours |= current->sa_sigaction == handlers[i];
    }
    return ours;
}

static void displace(const struct sigaction *current) {
    int i = 0;
    while (i < displaced_count && displaced[i].sa_handler != current->sa_handler) {
        i++;
    }
    if (i == MOST_DISPLACED) {
        i = 0; /* this one is passed over */
    } else if (i == displaced_count) {
        displaced[displaced_count++] = *current;
    }
    int flags = SA_SIGINFO | SA_NODEFER | SA_ONSTACK;
    sigaction(SIGBUS, &(struct sigaction){.sa_sigaction = handlers[i], .sa_flags = flags}, NULL);
}

/* faulthandler and torch install handlers too, at any time, so this is checked for each guard. */
static void install(void) {
    struct sigaction current;
    while (!installed(&current)) {
        if (!atomic_flag_test_and_set(&installing)) {
            if (!installed(&current)) {
                displace(&current);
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

typedef struct {
    void *target;
    const void *source;
    size_t nbytes;
} copy;

static void make_copy(void *argument) {
    const copy *it = argument;
    memmove(it->target, it->source, it->nbytes);
}

bool at_copy(void *target, const void *source, size_t nbytes) {
    return at_guarded(make_copy, &(copy){target, source, nbytes});
}
