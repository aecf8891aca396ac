#include <math.h>
#include <stddef.h>

void multiply(int n, int m, int p, float a[n][p], float b[p][m], float c[n][m]) {
    for (int i = 0; i < n; i++)
        for (int j = 0; j < m; j++) {
            c[i][j] = 0;
            for (int k = 0; k < p; k++) c[i][j] += a[i][k] * b[k][j];
        }
}

void transpose(int n, int m, const float *restrict in, float *restrict out) {
    for (int i = 0; i < n; i++)
        for (int j = 0; j < m; j++) out[j * n + i] = in[i * m + j];
}

void scale(int n, int m, float alpha, float a[n][m], float b[n][m]) {
    for (int i = 0; i < n; i++)
        for (int j = 0; j < m; j++) b[i][j] = alpha * a[i][j];
}

void matrix_vector(int n, int m, float a[n][m], float x[m], float y[n]) {
    for (int i = 0; i < n; i++) {
        float sum = 0;
        for (int j = 0; j < m; j++) sum += a[i][j] * x[j];
        y[i] = sum;
    }
}

void update_product(int n, int m, int p, double alpha, double c[n][m], double a[n][p],
                    double b[m][p]) {
    int i, j, k;
    for (i = 0; i < n; i++) {
        for (j = 0; j < m; j++) c[i][j] *= 0.5;
        for (k = 0; k < p; k++)
            for (j = 0; j < m; j++) c[i][j] += alpha * a[i][k] * b[j][k];
    }
}

void normal_equations(int n, int m, float a[n][m], float x[m], float y[m], float t[n]) {
    for (int j = 0; j < m; j++) y[j] = 0;
    for (int i = 0; i < n; i++) {
        t[i] = 0;
        for (int j = 0; j < m; j++) t[i] = t[i] + a[i][j] * x[j];
        for (int j = 0; j < m; j++) y[j] = y[j] + a[i][j] * t[i];
    }
}

void covariance(int n, int m, float data[n][m], float mean[m], float cov[m][m]) {
    float share = 1.0f / n, sum;
    for (int j = 0; j < m; j++) {
        sum = 0;
        for (int i = 0; i < n; i++) sum += data[i][j];
        mean[j] = sum * share;
    }
    for (int i = 0; i < m; i++)
        for (int j = i; j < m; j++) {
            sum = 0;
            for (int k = 0; k < n; k++) sum += (data[k][i] - mean[i]) * (data[k][j] - mean[j]);
            cov[i][j] = cov[j][i] = sum * share;
        }
}

void relax(int p, int n, int m, double a[n][m], double b[n][m]) {
    for (int t = 0; t < p; t++) {
        for (int i = 1; i < n - 1; i++)
            for (int j = 1; j < m - 1; j++)
                b[i][j] = 0.2 * (a[i][j] + a[i][j - 1] + a[i][j + 1] + a[i + 1][j] + a[i - 1][j]);
        for (int i = 1; i <= n - 2; i++)
            for (int j = m - 2; j > 0; --j) a[i][j] = b[i][j];
    }
}

void forward_solve(int n, double l[n][n], double x[n], double b[n]) {
    for (int i = 0; i < n; i++) {
        x[i] = b[i];
        for (int j = 0; j < i; j++) x[i] -= l[i][j] * x[j];
        x[i] /= l[i][i] + n;
    }
}

void eliminate(int n, double a[n][n]) {
    for (int k = 0; k < n; k++) {
        for (int i = k + 1; i < n; i++) a[i][k] /= a[k][k] + n;
        for (int i = k + 1; i < n; i++)
            for (int j = k + 1; j < n; j++) a[i][j] -= a[i][k] * a[k][j];
    }
}

static inline float rectified(float x) { return x > 0 ? x : 0; }

void convolve(int n, int m, const float *image, const float kernel[3][3], float *out) {
    for (int y = 0; y < n; y++)
        for (int x = 0; x < m; x++) {
            float sum = -2;
            for (int v = -1; v <= 1; v++)
                for (int u = -1; u <= 1; u++) {
                    const int at = (y + v) * m + x + u;
                    if (y + v >= 0 && y + v < n && x + u >= 0 && x + u < m)
                        sum += image[at] * kernel[v + 1][u + 1];
                }
            out[y * m + x] = rectified(sum);
        }
}

double spread(size_t n, size_t m, float a[n][m], int counts[1], float largest[1]) {
    double squares = 0;
    for (size_t i = 0; i < n; i++)
        for (size_t j = 0; j < m; j++) {
            squares += a[i][j] * a[i][j];
            if (a[i][j] > largest[0]) largest[0] = a[i][j];
            if (a[i][j] > 1) counts[0]++;
        }
    return sqrt(squares);
}

void batched_distances(int p, int n, int m, float a[p][n][5], float b[p][m][5], float d[p][n][m]) {
    for (int s = 0; s < p; s++)
        for (int i = 0; i < n; i++)
            for (int j = 0; j < m; j++) {
                float sum = 0;
                for (int k = 0; k < 5; k++) {
                    float gap = a[s][i][k] - b[s][j][k];
                    sum += gap * gap;
                }
                d[s][i][j] = fmax(sqrtf(sum), 0.5);
            }
}

float dot(int n, const float *x, const float *y) {
    float sum = 0;
    for (int i = 0; i < n; i++) sum += x[i] * y[2 * i];
    return sum;
}

void gauss_seidel(int p, int n, int m, double a[n][m]) {
    for (int t = 0; t < p % 3; t++)
        for (int i = 1; i < n - 1; i++)
            for (int j = 1; j < m - 1; j++)
                a[i][j] = (a[i - 1][j + 1] + a[i][j - 1] + a[i][j + 1] + a[i + 1][j - 1]) / 4;
}

void best_split(int n, int score[n][n]) {
    for (int i = n - 1; i >= 0; i--)
        for (int j = i + 1; j < n; j++)
            for (int k = i; k < j; k++)
                if (score[i][k] + score[k + 1][j] > score[i][j])
                    score[i][j] = score[i][k] + score[k + 1][j];
}

void shortest_paths(int n, float path[n][n]) {
    float through;
    for (int k = 0; k < n; k++)
        for (int i = 0; i < n; i++)
            for (int j = 0; j < n; j++) {
                through = path[i][k] + path[k][j] - 0.49f;
                path[i][j] = path[i][j] < through ? path[i][j] : through;
            }
}

void factorise(int n, double a[n][n], double d[n]) {
    double x;
    for (int i = 0; i < n; i++) {
        x = a[i][i] + n;
        for (int j = 0; j < i; j++) x -= a[i][j] * a[i][j];
        d[i] = 1 / sqrt(x);
        for (int j = i + 1; j < n; j++) {
            x = a[i][j];
            for (int k = 0; k < i; k++) x -= a[j][k] * a[i][k];
            a[j][i] = x * d[i];
        }
    }
}

static int smaller(int a, int b) { return a < b ? a : b; }
static int larger(int a, int b) { return a > b ? a : b; }

void banded(int n, int m, float a[n][m], float b[n][m]) {
    for (int i = 0; i < n; i++)
        for (int j = 0; j < m; j++)
            for (int k = larger(0, j - 3); k <= smaller(m - 1, j + 3); k++) b[i][j] += a[i][k];
}

void upper_product(int n, int p, float a[n][p], float c[n][n]) {
    for (int i = 0; i < n; i++)
        for (int j = 0; j < n; j++)
            if (j >= i)
                for (int k = 0; k < p; k++) c[i][j] += a[i][k] * a[j][k];
}

void times_triangle(int n, int m, double a[n][m], double t[m][m], double c[n][m]) {
    for (int i = 0; i < n; i++)
        for (int j = 0; j < m; j++)
            for (int k = j; k < m; k++) c[i][j] += a[i][k] * t[k][j];
}

void clip(int n, int m, float a[n][m], double b[n][m]) {
    for (int i = 0; i < n; i++)
        for (int j = 0; j < m; j++)
            if (a[i][j] > 1 && b[i][j] < 1.25)
                b[i][j] = 0;
            else
                a[i][j] *= 2;
}

void classify(int n, float a[n], double b[n]) {
    for (int i = 0; i < n; i++)
        b[i] =
            isnan(sqrtf(a[i] - 1)) ? lround(9 * b[i]) + ilogb(b[i]) : ldexp(b[i], labs(3 - i) % 4);
}

void running_sums(int n, int m, float a[n][m], float b[n][m]) {
    for (int i = 0; i < n; i++)
        for (int j = m - 2; j >= 0; j--) b[i][j] = 0.5f * b[i][j + 1] + a[i][j];
}
